"""The operators of com.microsoft that ONNX Runtime's quantizers write."""

import math
from typing import Any

import attrs
import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, move_axis, scan
from opsreg.catalogue.nn.recurrent_steps import ACTIVATIONS, Cell
from opsreg.core.dtypes import FLOAT32, FLOATS
from opsreg.core.errors import Mismatch
from opsreg.onnx.contrib import Only, contrib, not_implemented
from opsreg.onnx.converters import OnnxNode, Value
from opsreg.onnx.forms import OpNode, exports
from opsreg.onnx.operators.microsoft import ensured, positions_along, total, widened
from opsreg.onnx.operators.microsoft_attention import SHARED, attend_to_projection
from opsreg.onnx.operators.nn import over_trailing_axes

# Products of 8-bit codes. The sums are exact, and are scaled afterwards.


def _product(a: Any, b: Any, a_scale: Any, b_scale: Any, *zeros: Any, addend: Any = None) -> Any:
    """In float32, since the product of two float16 scales may vanish."""
    sums = ops.matmul_integer(a, b, *zeros)
    sums = sums if addend is None else sums + addend
    return sums.astype(FLOAT32) * (widened(a_scale) * widened(b_scale))


@contrib("MatMulIntegerToFloat", "A B a_scale b_scale a_zero_point? b_zero_point? bias?")
def matmul_integer_to_float(node: OnnxNode) -> Any:
    *operands, bias = node.inputs
    return as_dtype_of(total(_product(*operands), bias), operands[2].dtype)


def _dynamic_product(a: Any, b: Any, b_scale: Any, b_zero: Any) -> Any:
    """The floats of `a` are rounded to 8 bits first."""
    codes, a_scale, a_zero = ops.dynamic_quantize_linear(a)
    return _product(codes, b, a_scale, b_scale, a_zero, b_zero)


@contrib("DynamicQuantizeMatMul", "A B b_scale b_zero_point? bias?")
def dynamic_quantize_matmul(node: OnnxNode) -> Any:
    return total(_dynamic_product(*node.inputs[:4]), node.inputs[4])


@contrib(
    "QGemm",
    "A a_scale a_zero_point B b_scale b_zero_point C? y_scale? y_zero_point?",
    alpha=1.0,
    transA=0,
    transB=0,
)
def quantized_gemm(node: OnnxNode) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, addend, y_scale, y_zero = node.inputs
    if a.rank != 2 or b.rank != 2:
        raise Mismatch("A and B", "matrices", f"shapes {a.shape} and {b.shape}")
    a, b = a.T if node["transA"] else a, b.T if node["transB"] else b
    y = _product(a, b, a_scale * node["alpha"], b_scale, a_zero, b_zero, addend=addend)
    return y if y_scale is None else ops.quantize_linear(y, y_scale, y_zero)


@contrib(
    "QAttention",
    "input weight bias input_scale weight_scale mask_index? input_zero_point? weight_zero_point? "
    "past?",
    **SHARED,
    do_rotary=Only(0),
    past_present_share_buffer=Only(0),
)
def quantized_attention(node: OnnxNode) -> Any:
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = node.inputs
    packed = total(_product(x, weights, x_scale, w_scale, x_zero, w_zero), bias)
    return attend_to_projection(node, packed, bias.dtype, mask, past)


# Weights of a few bits.


def _unpacked(packed: Value, bits: int) -> Any:
    """Each byte as its codes, along a new axis. The first is in the lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return ops.rshift_bits(packed[..., None], shifts) & np.uint8(2**bits - 1)


@contrib(
    "MatMulNBits",
    "A B scales zero_points? g_idx! bias?",
    K=int,
    N=int,
    bits=4,
    block_size=int,
    accuracy_level=0,
    weight_prepacked=Only(0),
)
def matmul_n_bits(node: OnnxNode) -> Any:
    """accuracy_level is the least that will do, so float32 meets them all."""
    a, codes, scales, zeros, _, bias = node.inputs
    columns, bits, block = node["N"], node["bits"], node["block_size"]
    if bits not in (2, 4, 8):
        raise not_implemented(node, f"bits={bits}")
    if block < 1 or block * bits % 8:
        raise Mismatch("block_size", "a size that fills whole bytes", block)
    if a.rank == 0 or (isinstance(a.shape[-1], int) and a.shape[-1] != node["K"]):
        raise Mismatch("A", f"rows of K = {node['K']} elements", f"shape {a.shape}")
    blocks = -(-node["K"] // block)
    if zeros is not None and zeros.dtype not in FLOATS:
        zeros = _unpacked(zeros.reshape(columns, -(-blocks * bits // 8)), bits)
        zeros = ops.flatten_2d(zeros)[:, :blocks]
    codes = codes.reshape(columns, blocks, block * bits // 8)
    scales, zeros = (x and x.reshape(columns, blocks) for x in (scales, zeros))
    y = ops.matmul_low_bit(a if bias is None else widened(a), codes, scales, zeros, bits=bits)
    return y if bias is None else as_dtype_of(total(y, bias), a.dtype)


@exports("matmul_low_bit", operator="MatMul")
def export_matmul_low_bit(node: OpNode) -> Any:
    x, packed, scales, zeros = node.inputs
    bits, (columns, blocks, _) = node["bits"], packed.sizes
    wide = np.promote_types(FLOAT32, x.dtype) if x.dtype.kind == "f" else FLOAT32
    codes = node.cast(_unpacked(packed, bits), wide)
    centres = 2.0 ** (bits - 1) if zeros is None else node.cast(zeros, wide)[..., None, None]
    weights = (codes - centres) * node.cast(scales, wide)[..., None, None]
    rows = node.reshape(weights, [columns, blocks * packed.size(2) * 8 // bits])
    return node.cast(node.cast(x, wide) @ rows[:, : x.size(-1)].T, x.dtype)


# The QLinear operators: a float operator between dequantizing and quantizing.


def _real(node: OnnxNode, first: int) -> Any:
    """What the codes, scale and zero point from this input on stand for."""
    return ops.dequantize_linear(*node.inputs[first : first + 3])


def _codes(node: OnnxNode, y: Value, like: Value, first: int = -2) -> Any:
    scale, zero = node.inputs[first:][:2]
    return ops.quantize_linear(y, scale, zero, dtype=like.dtype)


_UNARY = "X X_scale X_zero_point? Y_scale Y_zero_point?"
_BINARY = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?"
_OPS = {"Add": "add", "Mul": "multiply", "Sigmoid": "sigmoid", "LeakyRelu": "lrelu"}


@contrib("QLinearAdd", _BINARY)
@contrib("QLinearMul", _BINARY)
@contrib("QLinearSigmoid", _UNARY)
@contrib("QLinearLeakyRelu", _UNARY, alpha=0.01)
def quantized_elementwise(node: OnnxNode) -> Any:
    operands = [_real(node, first) for first in range(0, len(node.inputs) - 2, 3)]
    y = node.emit(_OPS[node.op_type.removeprefix("QLinear")], *operands, **node.attributes)
    return _codes(node, y, node.inputs[0])


@contrib("QLinearSoftmax", _UNARY, axis=-1, opset=int)
def quantized_softmax(node: OnnxNode) -> Any:
    x = _real(node, 0)
    if node["opset"] < 13:
        y = over_trailing_axes(attrs.evolve(node, op_type="Softmax", inputs=(x,)))
    else:
        y = ops.softmax(x, axis=node["axis"])
    return _codes(node, y, node.inputs[0])


@contrib("QLinearConcat", "Y_scale Y_zero_point inputs*", axis=int)
def quantized_concat(node: OnnxNode) -> Any:
    if len(node.inputs) % 3 != 2:
        raise Mismatch("inputs", "codes, a scale and a zero point for each part", len(node.inputs))
    parts = [_real(node, first) for first in range(2, len(node.inputs), 3)]
    return _codes(node, ops.concat(*parts, axis=node["axis"]), node.inputs[2], first=0)


@contrib("QLinearWhere", "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero")
def quantized_where(node: OnnxNode) -> Any:
    chosen = ops.select(node.inputs[0], _real(node, 1), _real(node, 4))
    return _codes(node, chosen, node.inputs[1])


def _average_pool(node: OnnxNode, x: Value, count_include_pad: int, **window: Any) -> Any:
    """Unlike in AveragePool, what ceil_mode lets a window overhang counts as padding."""
    if not (count_include_pad and window["ceil_mode"]):
        return node.emit("average_pool", x, count_include_pad=count_include_pad, **window)
    counts = node.emit("lp_pool", ops.ones_like(x[:1, :1]), p=1, **window)
    return node.emit("average_pool", x, **window) * (counts / math.prod(window["kernel_shape"]))


@contrib("QLinearGlobalAveragePool", _UNARY, channels_last=0)
@contrib(
    "QLinearAveragePool",
    _UNARY,
    channels_last=0,
    kernel_shape=tuple,
    strides=(),
    pads=(),
    auto_pad="NOTSET",
    ceil_mode=0,
    count_include_pad=0,
)
def quantized_average_pool(node: OnnxNode) -> Any:
    x, window = _real(node, 0), dict(node.attributes)
    if channels_last := window.pop("channels_last"):
        x = move_axis(x, -1, 1)
    y = _average_pool(node, x, **window) if window else ops.global_average_pool(x)
    return _codes(node, move_axis(y, 1, -1) if channels_last else y, node.inputs[0])


# DynamicQuantizeLSTM, which rounds its input and each state to 8 bits. A state's scale depends on
# the whole batch at that step, so the layer is a scan and not an `lstm`.

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _cells(node: OnnxNode, directions: int) -> list[Cell]:
    """The arithmetic of each direction's gates, which is that of `lstm`."""
    names = [x.lower() for x in node["activations"] or ("Sigmoid", "Tanh", "Tanh") * directions]
    if len(names) != 3 * directions or not set(names) <= ACTIVATIONS.keys():
        expected = f"3 for each direction, among {', '.join(ACTIVATIONS)}"
        raise Mismatch("activations", expected, node["activations"])
    clip = None if node["clip"] == np.inf else node["clip"]
    parameters = {"alphas": node["activation_alpha"], "betas": node["activation_beta"]}
    options = {**node.attributes, **parameters, "activations": names, "clip": clip}
    return [Cell.of("lstm", index, options) for index in range(directions)]


def _direction(node: OnnxNode, index: int, x: Any, lengths: Any, cell: Cell) -> Any:
    """y and the last h and c. A sequence of length 0 ends in zeros."""
    own = (each and each[index] for each in node.inputs[1:4] + node.inputs[5:])
    w, r, bias, h, c, peepholes, w_scale, w_zero, r_scale, r_zero = own
    shares = _dynamic_product(x, w, w_scale, w_zero)
    if bias is not None:
        shares = shares + ops.add(*ops.split(bias, parts=2))
    shape = ops.concat(ops.shape_of(lengths), ops.shape_of(r, end=1))
    h, c = (ops.fill(shape, np.float32(0)) if each is None else each for each in (h, c))
    peepholes = () if peepholes is None else ops.split(peepholes, parts=3)

    def step(states: tuple[Any, Any], now: tuple[Any, Any]) -> Any:
        share, is_active = now
        sums = ops.split(share + _dynamic_product(states[0], r, r_scale, r_zero), parts=4, axis=-1)
        h, c = cell.step(sums, peepholes, states)
        h = ops.select(is_active, h, 0.0)  # so that it has no part in the next scale
        return (h, c), (h, c)

    steps, lengths = positions_along(x, 0)[:, None, None], lengths[:, None]
    _, (y, cells) = scan(step, (h, c), (shares, steps < lengths))
    lasts = (ops.select(steps == lengths - 1, each, 0.0) for each in (y, cells))
    return y, *(ops.reduce_sum(each, axes=(0,)) for each in lasts)


@contrib(
    "DynamicQuantizeLSTM",
    "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
    direction="forward",
    hidden_size=0,
    activations=(),
    activation_alpha=(),
    activation_beta=(),
    clip=np.inf,
    input_forget=0,
)
def dynamic_quantize_lstm(node: OnnxNode) -> Any:
    x, _, r, _, lengths = node.inputs[:5]
    backwards = _BACKWARDS.get(node["direction"], [])
    if len(backwards) != r.size(0):
        raise Mismatch("direction", f"one with {r.size(0)} directions, as R has", node["direction"])
    cells = _cells(node, len(backwards))
    count, batch = ops.shape_of(x)[0], ops.shape_of(x, start=1, end=2)
    lengths = ops.fill(batch, count) if lengths is None else lengths.astype("int64")
    fits = (lengths >= 0) & (lengths <= count)
    lengths = ensured(lengths, fits, "sequence_lens", "steps of X")
    # Steps past the longest sequence have no part in the scale of x.
    x = ops.select(positions_along(x, 0)[:, None, None] < ops.reduce_max(lengths), x, 0.0)
    results = []
    for index, is_backward in enumerate(backwards):
        steps = ops.reverse_sequence(x, lengths) if is_backward else x
        y, h, c = _direction(node, index, steps, lengths, cells[index])
        results.append((ops.reverse_sequence(y, lengths) if is_backward else y, h, c))
    return [ops.stack(*parts, axis=-3) for parts in zip(*results, strict=True)]
