"""Multiplies 8-bit codes as they are, where a model dequantizes both operands first."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg import ops
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.kernel import CPU
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, has_added_kernels
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.graph.draft import redrafted
from opsreg.graph.ir import ABSENT, Graph, Node, frozen
from opsreg.graph.passes.equivalents import along, is_plainly_scaled
from opsreg.graph.runtime.context import Runtime

MOST_TERMS = 2**31 // 255**2
"""No sum of so many products overflows int32."""


class _Coded(NamedTuple):
    codes: Any
    scale: Any
    zero_point: Any


def multiply_integers(graph: Graph, runtime: Runtime) -> Graph:
    """A `conv` or `matmul` gets exact integer sums, which are scaled afterwards."""
    sources = {n.outputs[0]: n for n in graph.nodes if n.calls("dequantize_linear")}
    if not sources:
        return _with_dense_columns(graph, runtime)
    draft = redrafted(attrs.evolve(graph, nodes=()))
    for node in graph.nodes:
        operands = [sources[name] for name in node.inputs[:2] if name in sources]
        gains = runtime.device is CPU or node.calls("matmul")  # on a GPU, im2col outweighs the sums
        if len(operands) < 2 or not gains or not _is_integer_layer(node, operands, graph):
            draft.extend([node])
            continue
        mark, draft.origin = draft.mark(), node.name
        x, weights = (_Coded(*map(draft.value, each.inputs)) for each in operands)
        layer = _convolution if node.op.name == "conv" else _product
        y = layer(x, weights, *map(draft.value, node.inputs[2:]), **node.attributes)
        draft.name([y], node.outputs, mark)
    graph = draft.graph(graph.outputs).between(graph.inputs, graph.outputs)
    return _with_dense_columns(graph, runtime)


def _with_dense_columns(graph: Graph, runtime: Runtime) -> Graph:
    """cuBLAS reads int8 weights only so, and would otherwise be given a new copy in each run."""
    if runtime.device is CPU:
        return graph
    constants = dict(graph.constants)
    for name in {node.inputs[1] for node in graph.nodes if node.calls("matmul_integer")}:
        if (weights := constants.get(name)) is not None and weights.ndim == 2:
            (constants[name],) = runtime.once("columns", [weights], partial(_by_column, weights))
    return attrs.evolve(graph, constants=constants)


def _by_column(weights: Array) -> list[Array]:
    return [frozen(np.asfortranarray(weights))]


def _convolution(x: _Coded, weights: _Coded, bias: Any, **attributes: Any) -> Any:
    sums = ops.conv_integer(x.codes, weights.codes, x.zero_point, weights.zero_point, **attributes)
    rank = weights.codes.rank
    y = sums.astype(FLOAT32) * along(x.scale * weights.scale, 1, rank)
    return y if bias is None else y + along(bias, 1, rank)


def _product(x: _Coded, weights: _Coded, *, transpose_y: bool, **_: Any) -> Any:
    matrix = weights.codes.T if transpose_y else weights.codes
    sums = ops.matmul_integer(x.codes, matrix, x.zero_point, weights.zero_point)
    return sums.astype(FLOAT32) * along(x.scale * weights.scale, -1, 1)


def _is_integer_layer(node: Node, operands: Sequence[Node], graph: Graph) -> bool:
    if not isinstance(node.op, OpDef) or has_added_kernels(graph.registry or GLOBAL, node.op):
        return False
    spec, given = graph.specs.get(operands[1].inputs[0]), node.attributes
    if not isinstance(spec, TensorSpec) or not spec.size:
        return False
    shape = sizes_of(spec)
    if node.calls("conv"):
        axis, bias = 0, graph.specs.get(node.inputs[2], TensorSpec(shape[:1], FLOAT32))
        is_plain = given["group"] == 1 or (given["group"], 1) == shape[:2]
        is_plain &= bias == TensorSpec(shape[:1], FLOAT32)
    elif node.calls("matmul"):
        axis = 0 if given["transpose_y"] else 1
        others = given["transpose_x"], given["transpose_z"], given["alpha"] != 1, given["beta"]
        is_plain = len(shape) == 2 and not any(others)
    else:
        return False
    fits = is_plain and math.prod(shape) // shape[axis] <= MOST_TERMS
    return fits and _are_bytes(operands[0], None, graph) and _are_bytes(operands[1], axis, graph)


def _are_bytes(source: Node, axis: int | None, graph: Graph) -> bool:
    """Whether it makes float32 of 8-bit codes, with one scale or one for each index on `axis`."""
    specs: list[Any] = [graph.specs.get(name) for name in source.inputs if name != ABSENT]
    if not all(isinstance(spec, TensorSpec) for spec in specs):
        return False
    codes, scale, *_ = specs
    if codes.dtype.itemsize > 1 or not is_plainly_scaled(source, specs):
        return False
    return bool(scale.size == 1 or source.attributes["axis"] % codes.rank == axis)
