"""Reads the name of an arm of either backend."""

from dynamiccl.errors import InputError
from dynamiccl.nccl.arms import Arm
from dynamiccl.plans import STOCK, GlooArm


def parse_arm(name: str) -> GlooArm | Arm | None:
    """None for stock. No name fits both backends."""
    problems = []
    for kind in () if name == STOCK else (GlooArm, Arm):
        try:
            return kind.parse(name)
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("{}. For NCCL, {}".format(*problems))
    return None
