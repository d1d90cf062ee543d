"""Runs the live tuner in drifting worlds, to compare policies without a cluster."""

from dynamiccl.simulation.experiment import simulate
from dynamiccl.simulation.results import Results

__all__ = ["Results", "simulate"]
