"""Calls the built plugin through its C interface, the way NCCL does."""

import ctypes as c
from itertools import product

from dynamiccl.nccl.arms import ALGORITHMS, COLLECTIVES, PROTOCOLS
from dynamiccl.nccl.plugin import plugin_path

CELLS = ["/".join(pair) for pair in product(ALGORITHMS, PROTOCOLS)]
COSTS = {"tree/ll": 30, "tree/simple": 40, "ring/ll": 10, "ring/simple": 20, "nvls/simple": 50}
DEFAULT = ("ring/ll", 0)

# The plugin's messages about a whole file pass two arguments, and those about a line pass three.
Logger = c.CFUNCTYPE(None, c.c_int, c.c_ulong, c.c_char_p, c.c_int, c.c_char_p, *[c.c_void_p] * 3)
Init = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_uint64, c.c_size_t, c.c_size_t, Logger, c.c_void_p, c.c_void_p)
Choose = c.CFUNCTYPE(
    c.c_int, c.c_void_p, c.c_int, c.c_size_t, c.c_int, c.c_void_p, *[c.c_int] * 3, c.c_void_p
)
Finalize = c.CFUNCTYPE(c.c_int, c.c_void_p)


class Tuner(c.Structure):
    _fields_ = (("name", c.c_char_p), ("init", Init), ("choose", Choose), ("finalize", Finalize))


class Communicator:
    def __init__(self, number=1, ranks=4, nodes=1, library=None):
        self.tuner = Tuner.in_dll(c.CDLL(str(library or plugin_path())), "ncclTunerPlugin_v5")
        self.context, warnings = c.c_void_p(), []

        def log(level, _subsystem, _file, _line, template, *arguments):
            if level == 2:
                text = c.create_string_buffer(1000)
                c.CDLL(None).snprintf(text, c.c_size_t(1000), template, *map(c.c_void_p, arguments))
                warnings.append(text.value.decode())

        if self.tuner.init(c.byref(self.context), number, ranks, nodes, Logger(log), None, None):
            raise RuntimeError(*warnings)

    def ask(self, nbytes=4096, collective="all_reduce", costs=COSTS, pipelined=1, registered=0):
        """The algorithm and protocol that NCCL would then run, and the channel count that it was given."""
        table, channels = (c.c_float * 21)(*[costs.get(cell, -1) for cell in CELLS]), c.c_int(0)
        call = COLLECTIVES.index(collective), nbytes, pipelined, table, 7, 3, registered, c.byref(channels)
        assert self.tuner.choose(self.context, *call) == 0
        assert [cost < 0 for cost in table] == [costs.get(cell, -1) < 0 for cell in CELLS]
        return CELLS[min((cost, i) for i, cost in enumerate(table) if cost >= 0)[1]], channels.value

    def close(self):
        assert self.tuner.finalize(self.context) == 0
