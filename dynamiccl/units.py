"""Sizes, rates and times as people read them."""

import humanize


def size_text(nbytes: float) -> str:
    """8388608 becomes '8 MiB'."""
    return humanize.naturalsize(nbytes, binary=True, format="%.4g")


def rate_text(bytes_per_second: float) -> str:
    """31.25e6 becomes '250 Mbit/s'."""
    return humanize.metric(8 * bytes_per_second, "bit/s")


def time_text(seconds: float) -> str:
    """0.286 becomes '286 ms'."""
    return humanize.metric(seconds, "s") if seconds < 1000 else humanize.precisedelta(round(seconds))
