"""libnd4j's arguments: where they lie in its lists, and how it spells flags, dtypes and axes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opsreg import ops
from opsreg.catalogue.signatures import axis_names
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch
from opsreg.core.rules import normal_axis

_DTYPE_CODES = {
    1: "bool",
    3: "float16",
    5: "float32",
    6: "float64",
    17: "bfloat16",
    **{7 + power: f"int{8 << power}" for power in range(4)},
    **{11 + power: f"uint{8 << power}" for power in range(4)},
}
INT32 = np.dtype(np.int32)
"""What libnd4j gives where opsreg would give int64."""
C_ORDER, F_ORDER = 99, 102
_EVERY_AXIS = 2**31 - 1
"""What ND4J's Java side passes as the axis of a whole reduction."""
ONE_VALUE = ["", "1", "1 1"]
"""The patterns of what libnd4j calls a scalar."""
LIST = ["", "_", "1 _", "_ 1"]
"""The patterns of some sizes, axes or counts."""


@attrs.frozen
class Argument(Attribute):
    """An attribute that takes libnd4j's spellings too, and may lie in several lists."""

    places: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """Positions, in `d_args` too. The first whose list is not empty counts."""

    def convert(self, value: Any) -> Any:
        return Attribute.convert(self, plain(self, value))


def plain(attribute: Attribute, value: Any) -> Any:
    """A flag as a bool, a dtype's code as its name, and a whole float as an int."""
    if attribute.kind in ("ints", "axes") and isinstance(value, list | tuple):
        return [_whole(each) for each in value]
    if not isinstance(value, numbers.Real):
        return value
    if attribute.kind == "bool":
        return bool(value)
    if attribute.kind == "dtype":
        return dtype_name(attribute.name, value)
    return value if attribute.kind == "float" else _whole(value)


def dtype_name(argument: str, code: Any) -> str:
    expect(code in _DTYPE_CODES, argument, f"a dtype code among {sorted(_DTYPE_CODES)}", code)
    return _DTYPE_CODES[code]


def _whole(value: Any) -> Any:
    is_whole = isinstance(value, bool | float | np.floating) and float(value).is_integer()
    return int(value) if is_whole else value


def ints(
    host: Array | None, otherwise: Sequence[int] = (), name: str = "inputs"
) -> tuple[int, ...]:
    """The numbers in a host input, flattened and truncated, or `otherwise` if it is absent."""
    if host is None:
        return tuple(otherwise)
    values = host.reshape(-1).tolist()
    expect(all(map(math.isfinite, values)), name, "whole numbers", values)
    return tuple(map(int, values))


def number(name: str, host: Array | None, otherwise: float | None = None) -> Any:
    """The one number in a host input, or `otherwise` if it is absent or empty."""
    if host is not None and host.size > 1:
        raise Mismatch(name, "one value", f"shape {host.shape}")
    value = otherwise if host is None or not host.size else host.reshape(-1).tolist()[0]
    expect(value is not None, name, "a value, as an input or as an argument", "none")
    return value


def whole(name: str, host: Array | None, otherwise: float | None = None) -> int:
    value = number(name, host, otherwise)
    expect(math.isfinite(value), name, "a whole number", value)
    return int(value)


def without_order(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """A list of sizes may start with a negated memory order, which changes no value."""
    return sizes[1:] if sizes[:1] in ((-C_ORDER,), (-F_ORDER,)) else sizes


def axes_within(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    """The axes, counted from 0 and sorted. None means all."""
    if not axes or _EVERY_AXIS in axes or (rank == 0 and {*axes} <= {0, -1}):
        return tuple(range(rank))
    return tuple(sorted({normal_axis(axis, rank, "axes") for axis in axes}))


def vector(size: str) -> list[str]:
    """The patterns of what libnd4j calls a vector, which may be a row or a column."""
    return [size, f"1 {size}", f"{size} 1"]


def spanning_patterns(axes: Sequence[int], x_rank: int) -> dict[str, Any]:
    """y has the sizes of x on these axes: alone, in place, or as a row or a column."""
    chosen, sizes = axes_within(x_rank, axes), axis_names(x_rank)
    alone = " ".join(sizes[axis] for axis in chosen)
    in_place = " ".join(size if axis in chosen else "1" for axis, size in enumerate(sizes))
    vectors = [f"1 {alone}", f"{alone} 1"] if len(chosen) == 1 else []
    whole = " ".join(sizes)
    return {"x": whole, "y": list(dict.fromkeys([alone, in_place, *vectors])), "z": whole}


def spanning(y: Any, x: Any, axes: Sequence[int]) -> Any:
    """Such a y, in the shape that broadcasts against x."""
    chosen = axes_within(x.ndim, axes)
    return ops.reshape(y, [size if axis in chosen else 1 for axis, size in enumerate(x.shape)])


def in_slots(arrays: Sequence[Any], is_given: Sequence[bool]) -> list[Any]:
    """An array for each true flag in turn, and None for each false one."""
    expect(len(arrays) >= sum(is_given), "inputs", f"{sum(is_given)} by the flags", len(arrays))
    remaining = iter(arrays)
    return [next(remaining) if each else None for each in is_given]


def expect(holds: bool, argument: str, expected: object, actual: object) -> None:
    if not holds:
        raise Mismatch(argument, expected, actual)
