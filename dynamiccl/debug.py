"""The package's logger, and how an error that the job can do without is recorded."""

import logging
from types import TracebackType

logger = logging.getLogger("dynamiccl")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("%(asctime)s dynamiccl[%(process)d] %(levelname)s %(message)s"))


def set_debug(on: bool) -> None:
    """Sends every record to stderr. When off, the logger is the program's to configure."""
    if on != (_handler in logger.handlers):
        (logger.addHandler if on else logger.removeHandler)(_handler)
        logger.setLevel(logging.DEBUG if on else logging.NOTSET)
        logger.propagate = not on


def log_error(error: BaseException) -> None:
    """For an error that goes no further, or only as one line of text."""
    logger.debug("caught %r", error, exc_info=error)


class ignored:
    """Suppresses these errors, and logs their tracebacks at debug level."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        if caught := isinstance(error, self._kinds):
            assert error is not None
            log_error(error)
        return caught
