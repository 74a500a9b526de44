"""Shares out the lines along an axis among the teams of teams.cuh."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from opsreg.core.dtypes import Array

from .lines import TILES_A_SHARE, WARP, power_of_two
from .nvrtc import struct

THREADS = 256
ITEMS = 7
"""For each thread in a tile. An odd number spreads them over the banks of shared memory."""
MACROS = {"THREADS": THREADS, "ITEMS": ITEMS}
ENOUGH_BLOCKS = 1024
STATE_BYTES = 16


def team_launcher(
    kernel: Any, outer: int, length: int, inner: int, is_reversed: bool, *, writes_lines: bool
) -> Callable[..., None]:
    """It takes the kernel's arrays. Where lines are shared, a first launch leaves the totals."""
    width = power_of_two(inner, WARP)
    team = power_of_two(-(-length // ITEMS), THREADS // width)
    blocks, tiles = -(-outer * inner * team // THREADS), -(-length // (team * ITEMS))
    share = max(TILES_A_SHARE, -(-tiles // max(1, ENOUGH_BLOCKS // blocks))) * team * ITEMS
    shares = -(-length // share)
    lines = struct([outer * inner, length, inner, width, team, share, shares, is_reversed])

    def launch(*arrays: Array) -> None:
        totals = arrays[0]  # which is not read
        if shares > 1:
            totals = cupy.ndarray(shares * outer * inner * STATE_BYTES, np.uint8)
            kernel((blocks, shares), (THREADS,), (*arrays, totals, lines, np.False_))
        grid = blocks, shares if writes_lines else 1
        kernel(grid, (THREADS,), (*arrays, totals, lines, np.True_))

    return launch
