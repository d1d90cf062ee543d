"""Observes and tunes NCCL groups, through the plugin in `dynamiccl.nccl`."""
