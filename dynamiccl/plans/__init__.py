"""Transfer schedules as data, and their cost on a topology."""
