"""The only user of torch: interception, Works, groups, and the Gloo and NCCL engines."""

import sys
from typing import TYPE_CHECKING, Any

from dynamiccl.bandit import make_policy
from dynamiccl.debug import log_error, logger, set_debug
from dynamiccl.errors import InputError
from dynamiccl.imports import own_imports
from dynamiccl.options import Options
from dynamiccl.runtime.arms import parse_arm

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from dynamiccl.runtime.process import Process

_process: "Process | None" = None
_refused = False


def check(options: Options) -> Options:
    """Refuses an unknown policy or arm before any rank starts."""
    # A policy of the user's own may be importable only from the script's folder.
    if "." not in options.policy.partition(":")[0]:
        make_policy(options.policy)
    if options.arm:
        parse_arm(options.arm)
    return options


def enable(*, registry: "CollectorRegistry | None" = None, **keywords: Any) -> None:
    """Tunes every collective from here on. Call it on every rank, before the first collective.

    The keywords are the options of `dynamiccl run`. Metrics are added to `registry`, if one is given.
    """
    global _process, _refused
    import torch  # first: under `dynamiccl run`, importing it enables us

    options = check(Options.load(keywords))
    if _process and _process.job and (options, registry) != (_process.options, _process.registry):
        raise InputError("dynamiccl's options cannot change after the first collective")
    set_debug(options.debug == "on")
    if _process:
        _process.registry, _process.options = registry, options
    elif options.mode != "off" and not _refused:
        try:
            if sys.platform != "linux":
                raise OSError("only Linux is supported")
            with own_imports():
                from dynamiccl.runtime.process import Process

            _process = Process(options, registry)
        except Exception as error:
            _refused = True
            log_error(error)
            logger.warning(
                "dynamiccl: running on stock, because it cannot start with torch %s on %s: %s",
                *(torch.__version__, sys.platform, error),
            )
