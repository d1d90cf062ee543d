"""Events in; metrics, log and report out."""
