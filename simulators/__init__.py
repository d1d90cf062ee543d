"""The namespace testbed and the scenarios that it shares with the simulator."""
