"""NCCL without torch: its arms, the tuner plugin, nccl-tests logs and tuner files."""
