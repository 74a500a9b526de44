"""ONNX's matrix products and transforms."""

from typing import Any

import numpy as np

from opsreg.catalogue.composing import as_dtype_of
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.rules import require_broadcast_to
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, Value, converts, maps
from opsreg.onnx.forms import OpNode, exports, require
from opsreg.onnx.package import onnx
from opsreg.onnx.standard import Standard

maps("Einsum", "einsum")
maps("Det", "matrix_determinant")
maps("GroupedMatMul", "grouped_matmul", transpose_weights="transB")
maps("DFT", "dft", scalars=True)
maps("STFT", "stft", scalars=True)
maps("HannWindow", "hann_window", scalars=True, dtype="output_datatype")
maps("HammingWindow", "hamming_window", dtype="output_datatype")
maps("BlackmanWindow", "blackman_window", scalars=True, dtype="output_datatype")
maps("MelWeightMatrix", "mel_weight_matrix", scalars=True, dtype="output_datatype")


def _product(node: OnnxNode, a: Value, b: Value) -> Any:
    op = "matmul" if a.dtype in FLOATS else "wrapping_matmul"
    return node.emit(op, a, b, transpose_x=node["transA"], transpose_y=node["transB"])


@converts("MatMul")
def matmul(node: OnnxNode) -> Any:
    return _product(node, *node.inputs)


def _swapped(x: Value, wanted: bool) -> Any:
    return x.mT if wanted and x.rank > 1 else x


@exports("matmul", "wrapping_matmul", operator="MatMul")
def export_matmul(node: OpNode) -> Any:
    x, y = node.inputs
    require(not node.attributes.get("beta"), "beta reads an array that a graph does not have")
    flips = {"transA": node["transpose_x"], "transB": node["transpose_y"]}
    is_matrix = all(getattr(v.spec, "rank", 0) == 2 and v.dtype in FLOATS for v in node.inputs)
    if is_matrix and any(flips.values()) and not node["transpose_z"]:
        return node.onnx("Gemm", x, y, alpha=node["alpha"], **flips)
    z = node.onnx("MatMul", _swapped(x, node["transpose_x"]), _swapped(y, node["transpose_y"]))
    z = _swapped(z, node.attributes.get("transpose_z", False) and min(x.rank, y.rank) > 1)
    alpha = node.attributes.get("alpha", 1)
    return z if alpha == 1 else z * node.number_like(alpha, z)


@exports("add")
def export_add(node: OpNode) -> Any:
    """The sum that a loaded Gemm ends in joins its product again, to round as the original did."""
    product, bias = node.inputs
    last = node.draft.nodes[-1] if node.draft.nodes else None
    if last is None or not isinstance(last.op, Standard) or last.op.name != "Gemm":
        return node.mapped()
    is_own = (last.name, last.outputs, len(last.inputs)) == (node.draft.origin, (product.name,), 2)
    if is_own and bias.is_constant and bias.spec == TensorSpec(product.shape[1:], product.dtype):
        options = {x.name: onnx.helper.get_attribute_value(x) for x in last.op.proto.attribute}
        return node.onnx("Gemm", *map(node.draft.value, last.inputs), bias, **options)
    return node.mapped()


def _require_addend_fits(c: Value, y: Value) -> None:
    """Adding would let C enlarge the product, so wait for the actual sizes wherever it might."""
    for axis in range(-min(c.rank, y.rank), 0):
        size, target = c.shape[axis], y.shape[axis]
        if size != 1 and (target in (1, None) or (isinstance(target, str) and size != target)):
            require_broadcast_to("C", c.sizes, y.sizes)
    require_broadcast_to("C", c.shape, y.shape)


def _scaled(term: Value, factor: float, dtype: DType) -> Any:
    term = as_dtype_of(term, dtype)
    if factor == 1:
        return term
    return term * (factor if dtype in FLOATS else np.array(int(factor) % 2**64).astype(dtype))


@converts("Gemm")
def gemm(node: OnnxNode) -> Any:
    a, b, c = node.inputs
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise Mismatch("A and B", "matrices", f"shapes {a.shape} and {b.shape}")
    alpha, beta = node["alpha"], 0.0 if c is None else node["beta"]
    if alpha == 1 and c is None:
        return _product(node, a, b)
    # 16-bit floats are rounded once, and integers scaled by a fraction are truncated once.
    wide = compute_dtype(a.dtype)
    y = _product(node, as_dtype_of(a, wide), as_dtype_of(b, wide))
    if c is not None:
        _require_addend_fits(c, y)
    if wide not in FLOATS and not (alpha.is_integer() and beta.is_integer()):
        wide = FLOAT64
    y = _scaled(y, alpha, wide)
    return as_dtype_of(y + _scaled(c, beta, wide) if beta else y, a.dtype)


_SHORT_FRAME = 64


@converts("STFT")
def stft(node: OnnxNode) -> Any:
    """Short frames are transformed in float64.

    Vocoders take their phase as atan(imaginary / real). In float32, the few terms of a frame that
    is constant often cancel exactly, and that 0 / 0 would turn a whole waveform into NaN.
    """
    x, step, window, length = node.inputs
    size = window.spec.size if window is not None and isinstance(window.spec, TensorSpec) else None
    if size is None or size > _SHORT_FRAME:
        return node.mapped()
    y = node.mapped(as_dtype_of(x, FLOAT64), step, as_dtype_of(window, FLOAT64), length)
    return as_dtype_of(y, x.dtype)


@converts("HammingWindow", until=28)
def hamming_window(node: OnnxNode) -> Any:
    """The coefficients were fixed before opset 29, and not at its defaults."""
    return node.mapped(alpha=25 / 46, beta=21 / 46)


@exports("dft")
def export_dft(node: OpNode) -> Any:
    x, length, axis = node.inputs
    if node.opset >= 20:
        return node.mapped()
    return node.mapped(x, length, axis=-2 if axis is None else axis.contents.item())


@exports("stft")
def export_stft(node: OpNode) -> Any:
    x, *rest = node.inputs
    is_real = getattr(x.spec, "rank", 3) == 2
    return node.mapped(node.emit("expand_dims", x, [-1]) if is_real else x, *rest)


@exports("hann_window", "blackman_window", "mel_weight_matrix")
def export_table(node: OpNode) -> Any:
    """It is made in float32 or float64, which is all that runtimes have."""
    sizes, edges = node.inputs[:3], [node.cast(each, FLOAT32) for each in node.inputs[3:]]
    return node.mapped(*sizes, *edges, dtype=FLOAT64 if node["dtype"] == FLOAT64 else FLOAT32)


@exports("hamming_window")
def export_hamming_window(node: OpNode) -> Any:
    """As a scaled Hann window, since the coefficients were fixed before opset 29."""
    hann = node.onnx("HannWindow", *node.inputs, periodic=node["periodic"], output_datatype=FLOAT64)
    return hann * (2 * node["beta"]) + (node["alpha"] - node["beta"])
