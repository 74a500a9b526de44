"""Products and convolutions of 8-bit codes. An epilogue takes their sums to floats or to codes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opsreg.catalogue.nn.windows import Sliding, Windows
from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.core.weights import is_weight, prepared

from ...common.elementwise import Elementwise
from ...common.results import c_ordered, copied_into
from ..arrays.strided_copy import dense
from ..conv.channels_last import as_matrix, by_pixel, to_first, to_last
from ..conv.depthwise import depthwise
from ..fusion.epilogue import Epilogue
from ..jit.compiler import host_is_supported
from ..product.im2col import Unfolding, can_unfold, padder
from ..product.integer_gemm import IntegerProduct, can_multiply, in_panels
from ..product.integer_loops import Dot

_INT32 = np.dtype(np.int32)


def _arranged(weights: Array, prepare: Callable[..., Array], *options: Dot) -> Array:
    kept = prepared(weights, prepare, *options)
    return prepare(weights, *options) if kept is None else kept


def _by_row(parameter: Array, x: Array) -> Array:
    """A parameter of x: one number, or a dense array with a number for every row."""
    if parameter.size == 1:
        return parameter
    column = parameter[:, None] if parameter.ndim == 1 else parameter
    return np.ascontiguousarray(np.broadcast_to(column, (*x.shape[:-1], 1)))


def _product(x: TensorSpec, y: TensorSpec, z: TensorSpec, epilogue: Epilogue) -> Runner | None:
    """It takes x, y, their zero points, and the epilogue's operands."""
    if y.rank != 2 or not can_multiply(*sizes_of(y)):
        return None
    shape, (depth, columns) = sizes_of(z), sizes_of(y)
    rows, dtypes = math.prod(shape[:-1]), (x.dtype, y.dtype)
    product = IntegerProduct(rows, columns, Unfolding.of_matrix(rows, depth, 1), dtypes, epilogue)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, y, x_zero, y_zero, *operands = inputs
        x_zeros = np.zeros((), x.dtype) if x_zero is None else _by_row(x_zero, x)
        out, panels = outs[0] if outs else None, _arranged(y, in_panels, product.dot)
        z = c_ordered(out, shape, epilogue.post_op.dtypes[-1])
        product.run(dense(x), x_zeros, panels, y_zero, z, *map(dense, operands))
        return (copied_into(z, out),)

    return run


def _filters_in_panels(weights: Array, dot: Dot) -> Array:
    return in_panels(as_matrix(weights), dot)


def _float_matrix(weights: Array) -> Array:
    taps = as_matrix(weights).astype(FLOAT32)
    return np.concatenate([taps, taps.sum(0, keepdims=True)])


def _dense_conv(
    x: TensorSpec, weights: TensorSpec, shape: Sequence[int], windows: Windows, epilogue: Epilogue
) -> Callable[..., Array] | None:
    (batch, channels, *_), filters, seen = sizes_of(x), shape[1], by_pixel(epilogue, shape)
    depth = math.prod(sizes_of(weights)[1:])
    if seen is None or not (can_unfold(batch, windows, channels) and can_multiply(depth, filters)):
        return None
    (finish, arranged), unfolding = seen, Unfolding.of_image(batch, windows, channels, 1)
    rows, dtypes = math.prod(shape) // filters, (x.dtype, weights.dtype)
    product = IntegerProduct(rows, filters, unfolding, dtypes, finish)
    padded = padder(windows)

    def convolved(x: Array, weights: Array, x_zero: Array, zeros: Array, *operands: Array) -> Array:
        image = padded(to_last(x), x_zero)
        panels = _arranged(weights, _filters_in_panels, product.dot)
        z = buffers.empty((batch, *shape[2:], filters), finish.post_op.dtypes[-1])
        product.run(image, x_zero, panels, zeros, z, *arranged(operands))
        return to_first(z)

    return convolved


def _depthwise_conv(
    x: TensorSpec, shape: Sequence[int], windows: Windows, epilogue: Epilogue
) -> Callable[..., Array] | None:
    slide = depthwise(shape, windows, x.dtype, epilogue)
    if slide is None:
        return None

    def convolved(x: Array, weights: Array, x_zero: Array, zeros: Array, *operands: Array) -> Array:
        taps = _arranged(weights, _float_matrix)
        if zeros is not None and np.count_nonzero(zeros):
            counts = np.append(np.ones(len(taps) - 1), len(taps) - 1).astype(FLOAT32)
            taps = taps - np.outer(counts, zeros)
        return slide(x, taps, x_zero, operands)

    return convolved


def _convolution(call: Call, epilogue: Epilogue) -> Runner | None:
    """It takes x, the weights, their zero points, and the epilogue's operands."""
    x, weights, shape = call.arguments["x"], call.arguments["weights"], sizes_of(call.outputs[0])
    windows = Sliding.of(call.attributes).over(sizes_of(x)[2:], sizes_of(weights)[2:])
    groups, convolved = call.attributes["group"], None
    if groups == 1:
        convolved = _dense_conv(x, weights, shape, windows, epilogue)
    elif groups == x.shape[1] == shape[1]:
        convolved = _depthwise_conv(x, shape, windows, epilogue)
    if convolved is None:
        return None

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, weights, x_zero, *rest = inputs
        z = convolved(x, weights, np.zeros((), x.dtype) if x_zero is None else x_zero, *rest)
        return fill(np, outs, [z]) if outs else (z if is_weight(weights) else dense(z),)

    return run


def _bind_sums(call: Call, formula: Call | None, device: Device) -> Runner | None:
    if not (all(spec.size for spec in (*call.inputs[:2], *call.outputs)) and host_is_supported()):
        return None
    shape, is_product = sizes_of(call.outputs[0]), call.op.name == "matmul_integer"
    groups = [shape[:-1], shape[-1:]] if is_product else [shape[:1], shape[1:2], shape[2:]]
    merged = [(math.prod(group),) for group in groups]
    epilogue = Epilogue.of(Elementwise.of(formula), merged) if formula else Epilogue.none(_INT32)
    if epilogue is None:
        return None
    if is_product:
        return _product(call.inputs[0], call.inputs[1], call.outputs[0], epilogue)
    return _convolution(call, epilogue)


for _op in ("matmul_integer", "conv_integer"):
    _kernel = Kernel(
        "cpu", ("cpu",), lambda call, device: _bind_sums(call, None, device), bind_fused=_bind_sums
    )
    builtin_kernel(_op, _kernel)
