"""Measurements in; decisions and events out."""
