"""Points NCCL at our plugin, unless that would displace a tuner that it would have found by itself."""

import ctypes
import errno
import os
from pathlib import Path

from dynamiccl.debug import ignored, log_error
from dynamiccl.errors import InputError
from dynamiccl.nccl.plugin import plugin_path

SYSTEM_CONF = Path("/etc/nccl.conf")
_TUNER_SYMBOLS = [f"ncclTunerPlugin_v{version}" for version in range(2, 10)]


def prepare_environment() -> str | None:
    """Set `NCCL_TUNER_PLUGIN` before the first communicator, or return why NCCL can only be observed."""
    try:
        ours = plugin_path()
    except InputError as error:
        return str(error)
    settings = _settings()
    if settings.get("NCCL_TUNER_CONFIG_FILE"):
        return "NCCL_TUNER_CONFIG_FILE already fixes NCCL's choices"
    if named := settings.get("NCCL_TUNER_PLUGIN"):
        return None if Path(named).resolve() == ours else f"NCCL_TUNER_PLUGIN is already set to {named}"
    # NCCL skips this policy's own choice of algorithm whenever any tuner is loaded.
    if settings.get("NCCL_CTA_POLICY", "").upper() not in ("", "0", "DEFAULT"):
        return "NCCL_CTA_POLICY is set, and a tuner may override it"
    try:
        if reason := _unnamed_tuner(settings):
            return reason
    except OSError as error:
        log_error(error)
        return f"an NCCL plugin that may hold a tuner could not be inspected ({error})"
    os.environ["NCCL_TUNER_PLUGIN"] = str(ours)
    return None


def _settings() -> dict[str, str]:
    """NCCL's view: the environment, then the user's file, then the system's. The first value wins."""
    settings = dict(os.environ)
    for path in Path(settings.get("NCCL_CONF_FILE") or f"{settings.get('HOME')}/.nccl.conf"), SYSTEM_CONF:
        with ignored(OSError):
            for line in path.read_text(errors="replace").splitlines():
                name, equals, value = line.partition("=")
                if equals:
                    settings.setdefault(name, value)
    return settings


def _unnamed_tuner(settings: dict[str, str]) -> str | None:
    if _load("tuner", "") is not None:
        return "NCCL already finds a tuner, libnccl-tuner.so"
    for name in settings.get("NCCL_NET_PLUGIN", "").split(","):
        library = _load("net", name)
        if any(hasattr(library, symbol) for symbol in _TUNER_SYMBOLS):
            return f"the network plugin {name or 'libnccl-net.so'} has its own tuner"
    if _load("env", settings.get("NCCL_ENV_PLUGIN", "")) is not None:
        return "an NCCL environment plugin is installed, and may name a tuner"
    return None


def _load(kind: str, name: str) -> ctypes.CDLL | None:
    """Open a plugin by NCCL's rules for names. Raises `OSError` for one that exists and does not load."""
    if name.lower() == "none":
        return None
    if name.upper() == "STATIC_PLUGIN":
        return ctypes.CDLL(None)
    for file in [name, f"libnccl-{kind}-{name}.so"] if name else [f"libnccl-{kind}.so"]:
        try:
            return ctypes.CDLL(file)
        except OSError as error:
            # A library that lacks a dependency here may still load in the job, after torch has loaded CUDA.
            if not (str(error).startswith(f"{file}:") and os.strerror(errno.ENOENT) in str(error)):
                raise
    return None
