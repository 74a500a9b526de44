"""ONNX's matrix products and determinant."""

from typing import Any

from opsreg.core.dtypes import FLOAT64, FLOATS, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.rules import require_broadcast_to
from opsreg.onnx.converters import OnnxNode, Value, converts, maps
from opsreg.onnx.normalization import in_dtype

maps("Einsum", "einsum", equation="equation")
maps("Det", "matrix_determinant")
maps("GroupedMatMul", "grouped_matmul", transpose_weights="transB")


def _product(node: OnnxNode, a: Value, b: Value) -> Any:
    op = "matmul" if a.dtype in FLOATS else "wrapping_matmul"
    return node.emit(op, a, b, transpose_x=node["transA"], transpose_y=node["transB"])


@converts("MatMul")
def matmul(node: OnnxNode) -> Any:
    return _product(node, *node.inputs)


@converts("Gemm")
def gemm(node: OnnxNode) -> Any:
    a, b, c = node.inputs
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise Mismatch("A and B", "matrices", f"shapes {a.shape} and {b.shape}")
    alpha, beta = node["alpha"], 0.0 if c is None else node["beta"]
    if alpha == 1 and c is None:
        return _product(node, a, b)
    # 16-bit floats are rounded once, and integers once scaled by a fraction are truncated once.
    wide = compute_dtype(a.dtype)
    y = _product(node, in_dtype(node, a, wide), in_dtype(node, b, wide))
    if c is not None:
        require_broadcast_to("C", c.shape, y.shape)
    if wide not in FLOATS and not (alpha.is_integer() and beta.is_integer()):
        wide = FLOAT64

    def scaled(term: Value, factor: float) -> Any:
        term = in_dtype(node, term, wide)
        return term if factor == 1 else term * (factor if wide in FLOATS else int(factor))

    y = scaled(y, alpha) + scaled(c, beta) if beta else scaled(y, alpha)
    return in_dtype(node, y, a.dtype)
