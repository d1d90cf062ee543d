"""Tunes Gloo groups, by running plans over links of our own."""
