"""Runs a kernel over a batch of matrices a few at a time, so that its scratch arrays stay small."""

import math
from collections.abc import Callable
from typing import Any

from opsreg.core.dtypes import FLOAT64, Array
from opsreg.core.opdef import as_tuple

from ..pieces import fitting, pieces
from ..support import portable


def by_pieces(function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers a function whose inputs and results all have the batch axes of its first input."""

    @portable(function.__name__)
    def kernel(xp: Any, a: Array, *others: Array | None, **attributes: Any) -> Any:
        inputs, batch = (a, *others), a.shape[:-2]
        count, given = math.prod(batch), [x for x in inputs if x is not None]
        if attributes.get("full"):  # a square factor may be far larger than any input
            each = max(a.shape[-2:]) ** 2
        else:
            each = max(math.prod(x.shape[len(batch) :]) for x in given)
        together = fitting(xp, each)
        if count <= together:
            return function(xp, *inputs, **attributes)
        stacks = [x if x is None else x.reshape(count, *x.shape[len(batch) :]) for x in inputs]
        # Mixed inputs' results stay in float64, so that they too are rounded only once.
        floats = a.dtype if all(x.dtype == a.dtype for x in given) else FLOAT64
        results: list[Array] = []
        for some in pieces(count, together):
            piece = [x if x is None else x[some] for x in stacks]
            ys = as_tuple(function(xp, *piece, **attributes))
            results = results or [
                xp.empty((count, *y.shape[1:]), floats if y.dtype == FLOAT64 else y.dtype)
                for y in ys
            ]
            for result, y in zip(results, ys, strict=True):
                result[some] = y
        return [result.reshape(batch + result.shape[1:]) for result in results]

    return function
