"""Events in; metrics, log and report out."""

from dynamiccl.observe.observers import Observers

__all__ = ["Observers"]
