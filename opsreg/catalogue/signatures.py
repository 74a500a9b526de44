"""Dtypes, inputs and shape patterns that several families declare their ops with."""

from typing import Any

from opsreg.core.dtypes import EVERY_DTYPE, INTEGERS, NUMBERS, STRINGS, as_dtypes
from opsreg.core.opdef import Input

SORTABLE = NUMBERS + STRINGS
COMPLEX = as_dtypes(["complex64", "complex128"])

X = Input("x", EVERY_DTYPE)
INDICES = Input("indices", INTEGERS)
LIKE_X: Any = {"shapes": {"x": "*shape", "y": "*shape"}, "dtype_of": {"y": "x"}}
"""The options of an op whose output y has the shape and dtype of x."""


def axis_names(rank: int, letter: str = "d") -> list[str]:
    """The words of a pattern for an array of this rank."""
    return [f"{letter}{axis}" for axis in range(rank)]
