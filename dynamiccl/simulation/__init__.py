"""Drifting worlds, experiments and replay."""
