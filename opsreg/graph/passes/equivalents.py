"""Definitions that stand in for some ops in a graph, where their steps can be folded and fused."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import attrs
import numpy as np

from opsreg import ops
from opsreg.core.dtypes import FLOAT32, DType, as_dtypes
from opsreg.core.opdef import Definition, OpDef
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.spec import TensorSpec
from opsreg.graph.draft import Draft
from opsreg.graph.ir import ABSENT, Node

_SHORT_INTEGERS = as_dtypes(["int8", "uint8", "int16", "uint16"])


def along(parameter: Any, axis: int, rank: int) -> Any:
    """One number, or a vector along an axis of an array of this rank, ready to broadcast."""
    if parameter.spec.size == 1:
        return ops.reshape(parameter, np.zeros(0, np.int64))
    return ops.reshape(parameter, (-1, *[1] * (rank - 1 - axis % rank)))


def _batch_norm(x: Any, gain: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float) -> Any:
    scale = gain / ops.sqrt(variance + epsilon)
    return (x - along(mean, 1, x.rank)) * along(scale, 1, x.rank) + along(bias, 1, x.rank)


def _quantize(x: Any, scale: Any, zero: Any, *, axis: int, dtype: DType | None, **_: Any) -> Any:
    steps = ops.rint(x / along(scale, axis, x.rank))
    if zero is not None:
        steps, dtype = steps + along(zero, axis, x.rank).astype(FLOAT32), zero.dtype
    return lookup(BUILTINS, "_saturated")(steps, dtype="uint8" if dtype is None else dtype)


def _dequantize(x: Any, scale: Any, zero: Any, *, axis: int, **_: Any) -> Any:
    steps = x.astype(FLOAT32)
    if zero is not None:
        steps = steps - along(zero, axis, x.rank).astype(FLOAT32)
    return steps * along(scale, axis, x.rank)


def _has_known_statistics(node: Node, specs: Sequence[TensorSpec], draft: Draft) -> bool:
    x, *parameters = specs
    is_plain = x.rank > 1 and all(spec.rank == 1 for spec in parameters)
    are_single = all(spec.dtype == FLOAT32 for spec in specs)
    return is_plain and are_single and draft.constants.keys() >= set(node.inputs[1:])


def is_plainly_scaled(node: Node, specs: Sequence[TensorSpec]) -> bool:
    """Whether it goes between float32 and short integers, with parameters of a known size."""
    given, numbers, codes = node.attributes, node.attributes["dtype"], specs[0].dtype
    if node.op.name == "quantize_linear":
        numbers, codes = specs[0].dtype, specs[2].dtype if len(specs) > 2 else given["dtype"]
    floats = (specs[1].dtype, numbers, given.get("precision"))
    is_single = all(dtype is None or dtype == FLOAT32 for dtype in floats)
    is_whole = not given["block_size"] and all(spec.size for spec in specs[1:])
    return is_single and is_whole and (codes is None or codes in _SHORT_INTEGERS)


_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "batch_norm": _batch_norm,
    "quantize_linear": _quantize,
    "dequantize_linear": _dequantize,
}


def equivalent(node: Node, draft: Draft) -> OpDef | None:
    """The node's op with a definition that holds for this call, if there is one."""
    if not node.calls(*_EQUIVALENTS):
        return None
    specs: list[Any] = [draft.specs[name] for name in node.inputs if name != ABSENT]
    if node.op.name == "batch_norm":
        return _defined(node.op) if _has_known_statistics(node, specs, draft) else None
    return _defined(node.op) if is_plainly_scaled(node, specs) else None


@cache
def _defined(op: OpDef) -> OpDef:
    return attrs.evolve(op, definition=Definition(_EQUIVALENTS[op.name]))
