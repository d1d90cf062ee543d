"""Keeps our imports and the script's apart, when a file of the user's is named like a library."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder

_LIBRARY = os.path.dirname(os.__file__)  # noqa: PTH120 - pathlib may itself be hidden


@contextmanager
def own_imports() -> Iterator[None]:
    """Within it a `secrets.py` beside the script hides nothing, and afterwards the script still gets its own.

    The standard library comes first, and the script's folder last.
    """
    usual = list(sys.path)
    standard = [entry for entry in usual if entry in (_LIBRARY, f"{_LIBRARY}/lib-dynload")]
    script = [] if sys.flags.safe_path else usual[:1]
    ours = standard + [entry for entry in usual if entry not in standard + script] + script
    # Only a folder that comes before the standard library can hide anything.
    users = usual[: usual.index(standard[0])] if standard else []

    def is_contested(name: str) -> bool:
        if "." in name or name in ("__main__", "dynamiccl", "torch"):
            return False
        theirs = PathFinder.find_spec(name, users)
        own = PathFinder.find_spec(name, ours) if theirs and theirs.origin else None
        return bool(theirs and own and own.origin != theirs.origin)

    def remove(packages: set[str]) -> dict:
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages
        }

    def is_users(name: str) -> bool:
        theirs = PathFinder.find_spec(name, users)
        return bool(theirs and getattr(sys.modules[name], "__file__", None) == theirs.origin)

    hidden = remove({name for name in list(sys.modules) if is_contested(name) and is_users(name)})
    before = set(sys.modules)
    sys.path[:] = ours
    try:
        with _imported_at_once(is_contested):
            yield
    finally:
        sys.path[:] = usual + [entry for entry in sys.path if entry not in ours]
        remove({name for name in set(sys.modules) - before if is_contested(name)})
        sys.modules.update(hidden)


@contextmanager
def _imported_at_once(is_contested: Callable[[str], bool]) -> Iterator[None]:
    """A lazy import would be resolved later, on the script's path."""
    if sys.version_info < (3, 15):
        yield
        return

    def may_wait(importer: str | None, name: str, _: object) -> bool:
        # The standard library's may be there to break a cycle.
        is_standard = str(importer).partition(".")[0] in sys.stdlib_module_names
        return is_standard and not is_contested(name.partition(".")[0])

    usual = sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(may_wait)
    try:
        yield
    finally:
        sys.set_lazy_imports_filter(usual)
