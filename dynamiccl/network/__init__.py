"""The shape of a network, and the scenario files that describe one."""
