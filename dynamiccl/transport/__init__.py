"""TCP, shared memory, the bandwidth test and the executor. It imports no torch."""
