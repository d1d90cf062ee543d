"""The binding to the C plugin: force one collective's arm, and read back what NCCL offered."""

import ctypes
from itertools import product
from pathlib import Path

from dynamiccl.errors import InputError
from dynamiccl.nccl.arms import ALGORITHMS, COLLECTIVES, PROTOCOLS, Arm

LIBRARY = Path(__file__).with_name("libdynamiccl_tuner.so")


def plugin_path() -> Path:
    if not LIBRARY.is_file():
        raise InputError(
            "the NCCL plugin was not built, so NCCL tuning is off; "
            "install a C compiler, then reinstall dynamiccl with pip's --no-cache-dir"
        )
    return LIBRARY.resolve()


class Offer(ctypes.Structure):
    """What NCCL asked about one collective.

    `communicator` is the same number on all of its ranks. `nbytes` is the whole message: the output of
    an all-gather, the input of a reduce-scatter. `applied` is true if the decision was forced.
    """

    _fields_ = (
        ("communicator", ctypes.c_uint64),
        ("nbytes", ctypes.c_uint64),
        ("_collective", ctypes.c_int32),
        ("ranks", ctypes.c_int32),
        ("nodes", ctypes.c_int32),
        ("applied", ctypes.c_int32),
        ("_microseconds", ctypes.c_float * (len(ALGORITHMS) * len(PROTOCOLS))),
    )

    @property
    def collective(self) -> str:
        return COLLECTIVES[self._collective]

    @property
    def predicted_seconds(self) -> dict[Arm, float]:
        """The available arms, by NCCL's cost model. Stock runs the first of the cheapest."""
        cells = zip(product(ALGORITHMS, PROTOCOLS), self._microseconds, strict=True)
        return {Arm(*pair): microseconds * 1e-6 for pair, microseconds in cells if microseconds >= 0}


class Plugin:
    """Brackets one collective, on the thread that calls it.

        plugin.watch()  # or decide(), once an offer has named the communicator
        try:
            work = collective()
        finally:
            offer = plugin.finish()

    The plugin cannot see a CUDA graph being captured: the caller must not `decide` during one.
    """

    def __init__(self) -> None:
        # PyDLL keeps the GIL: these calls are far shorter than the wait to get it back.
        library = ctypes.PyDLL(str(plugin_path()))
        self._begin, self._end = library.dynamiccl_begin, library.dynamiccl_end
        self._begin.argtypes = [ctypes.c_uint64, ctypes.c_int, ctypes.c_uint64] + [ctypes.c_int] * 3
        self._end.restype = ctypes.POINTER(Offer)
        self._communicators = library.dynamiccl_communicators

    @property
    def communicators(self) -> int:
        """How many live communicators use the plugin. NCCL does not say when it fails to load one."""
        return self._communicators()

    def watch(self) -> None:
        """Record what NCCL offers, and leave its choice alone."""
        self._open(0, 0, 0, -1, -1, 0)

    def decide(self, arm: Arm, communicator: int, collective: str, nbytes: int) -> None:
        """Force the arm on just this call, if NCCL offers it. Every rank must decide alike."""
        algorithm, protocol = ALGORITHMS.index(arm.algorithm), PROTOCOLS.index(arm.protocol)
        self._open(communicator, COLLECTIVES.index(collective), nbytes, algorithm, protocol, arm.channels)

    def finish(self) -> Offer | None:
        """Clear the decision. `None` means that NCCL did not ask on this thread, and so chose for itself."""
        offer = self._end()
        return Offer.from_buffer_copy(offer.contents) if offer else None

    def _open(self, *decision: int) -> None:
        if not self._begin(*decision):
            raise MemoryError("the NCCL plugin could not store this thread's decision")
