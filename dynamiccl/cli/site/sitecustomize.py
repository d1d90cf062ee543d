"""Python runs this first in every process of a launched job. It enables dynamiccl once torch is imported.

Waiting for the script's own import keeps the order of everything that the script does before it.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _enable() -> None:
    try:
        import_module("dynamiccl").enable()
    except Exception as error:  # it would come out of the script's `import torch`
        print(f"dynamiccl: running on stock, because of {type(error).__name__}: {error}", file=sys.stderr)
        if os.environ.get("DYNAMICCL_DEBUG") == "on":  # the logger may be what could not be set up
            sys.__excepthook__(type(error), error, error.__traceback__)


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        # Stays until torch really runs: libraries look torch up without importing it.
        sys.meta_path.remove(self)
        try:
            spec = find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_enable(module: Any) -> None:
                sys.meta_path.remove(self)
                execute(module)
                # The job may start other Pythons, with environments of their own.
                if find_spec("dynamiccl"):
                    _enable()

            spec.loader.exec_module = execute_then_enable  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _AfterTorch())

# Step aside for the sitecustomize that this one hides, if there is one.
sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
_ours = sys.modules.pop("sitecustomize")
if find_spec("sitecustomize"):
    import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = _ours
