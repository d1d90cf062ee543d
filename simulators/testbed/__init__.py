"""A real network on one Linux machine, built from a scenario with namespaces, bridges and `tc tbf`."""

from simulators.testbed.bed import Testbed, available
from simulators.testbed.namespaces import TestbedError

__all__ = ["Testbed", "TestbedError", "available"]
