"""Times several implementations of one thing fairly on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 5
BATCH_SECONDS = 0.02
SETTLE_SECONDS = 0.05
"""Long enough for the last implementation's threads to stop spinning."""


def _seconds_per_call(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def compare(
    functions: Mapping[str, Callable[[], object]], rounds: int = ROUNDS
) -> dict[str, float]:
    """Seconds a call: the median over rounds, in each of which every function has a warm turn."""
    calls = {}
    for name, function in functions.items():
        function()
        calls[name] = max(5, round(BATCH_SECONDS / _seconds_per_call(function, 3)))
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(SETTLE_SECONDS)
            _seconds_per_call(function, calls[name] // 2)
            times[name].append(_seconds_per_call(function, calls[name]))
    return {name: statistics.median(each) for name, each in times.items()}
