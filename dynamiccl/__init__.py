"""Tunes PyTorch's collectives to the network, live, in an unmodified job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dynamiccl.imports import own_imports

if TYPE_CHECKING:
    from dynamiccl.bandit import Controller
    from dynamiccl.runtime import enable
    from dynamiccl.simulation import simulate

__version__ = "0.1.0"
__all__ = ["Controller", "enable", "simulate"]

# Imported on first use, so that the controller and the command line never pay for torch.
_HOMES = {"Controller": "bandit", "enable": "runtime", "simulate": "simulation"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dynamiccl' has no attribute {name!r}")
    with own_imports():
        globals()[name] = getattr(import_module(f"dynamiccl.{_HOMES[name]}"), name)
    return globals()[name]
