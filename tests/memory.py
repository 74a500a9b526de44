"""Measures memory."""

import tracemalloc


def with_peak(function):
    """The function's result, and the most bytes that Python and NumPy held for it at once."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
