"""Shares out the lines along an axis among the teams of teams.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Teams(NamedTuple):
    blocks: int
    shares: int
    total_bytes: int
    """Room for a state for each share of each line."""
    lines: Array
    """The kernel's argument."""

    @classmethod
    def of(cls, outer: int, length: int, inner: int, is_reversed: bool) -> "Teams":
        width = power_of_two(inner, WARP)
        team = power_of_two(-(-length // ITEMS), THREADS // width)
        blocks, tiles = -(-outer * inner * team // THREADS), -(-length // (team * ITEMS))
        share = max(TILES_A_SHARE, -(-tiles // max(1, ENOUGH_BLOCKS // blocks))) * team * ITEMS
        shares = -(-length // share)
        words = outer * inner, length, inner, width, team, share, shares, is_reversed
        return cls(blocks, shares, shares * outer * inner * STATE_BYTES, struct(words))

    def launch(self, kernel: Any, arrays: Sequence[Array], last_shares: int) -> None:
        """Where lines are shared, a first launch leaves the totals for the last."""
        totals = arrays[0]
        if self.shares > 1:
            totals = cupy.ndarray(self.total_bytes, np.uint8)
            kernel((self.blocks, self.shares), (THREADS,), (*arrays, totals, self.lines, np.False_))
        kernel((self.blocks, last_shares), (THREADS,), (*arrays, totals, self.lines, np.True_))
