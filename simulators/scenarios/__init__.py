"""The scenario files that ship with dynamiccl."""
