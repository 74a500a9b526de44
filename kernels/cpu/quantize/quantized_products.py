"""Products and convolutions of 8-bit codes. An epilogue takes their sums to floats or to codes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, Array, DType
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.core.weights import is_weight, prepared

from ...common.results import c_ordered, copied_into
from ..arrays.strided_copy import dense
from ..conv.channels_last import as_matrix, by_pixel, to_first, to_last
from ..conv.depthwise import depthwise
from ..conv.direct import Layer
from ..fusion.epilogue import Epilogue
from ..jit.compiler import host_is_supported
from ..product.im2col import Unfolding, can_unfold, padder
from ..product.integer_gemm import IntegerProduct, can_multiply, in_panels
from ..product.integer_loops import Dot

Convolved = Callable[..., Array]
"""Takes x, the weights, their zero points, and the epilogue's operands."""


def _arranged(weights: Array, prepare: Callable[..., Array], *options: Dot) -> Array:
    kept = prepared(weights, prepare, *options)
    return prepare(weights, *options) if kept is None else kept


def _by_row(parameter: Array, x: Array) -> Array:
    """A parameter of x: one number, or a dense array with a number for every row."""
    if parameter.size == 1:
        return parameter
    column = parameter[:, None] if parameter.ndim == 1 else parameter
    return np.ascontiguousarray(np.broadcast_to(column, (*x.shape[:-1], 1)))


def _product(call: Call, epilogue: Epilogue) -> Runner | None:
    x, y = call.inputs[:2]
    if y.rank != 2 or not can_multiply(*sizes_of(y)):
        return None
    shape, (depth, columns) = sizes_of(call.outputs[0]), sizes_of(y)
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


def _dense_conv(layer: Layer, dtypes: Sequence[DType], epilogue: Epilogue) -> Convolved | None:
    (batch, _, channels, filters, windows), shape = layer, layer.shape
    fits = can_unfold(batch, windows, channels) and can_multiply(channels * layer.taps, filters)
    if not (fits and (seen := by_pixel(epilogue, shape))):
        return None
    (finish, arranged), unfolding = seen, Unfolding.of_image(batch, windows, channels, 1)
    product = IntegerProduct(math.prod(shape) // filters, filters, unfolding, dtypes, finish)
    padded = padder(windows)

    def convolved(x: Array, weights: Array, x_zero: Array, zeros: Array, *operands: Array) -> Array:
        image = padded(to_last(x), x_zero)
        panels = _arranged(weights, _filters_in_panels, product.dot)
        z = buffers.empty((batch, *shape[2:], filters), finish.post_op.dtypes[-1])
        product.run(image, x_zero, panels, zeros, z, *arranged(operands))
        return to_first(z)

    return convolved


def _depthwise_conv(layer: Layer, dtype: DType, epilogue: Epilogue) -> Convolved | None:
    slide = depthwise(layer, dtype, epilogue)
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
    layer, dtypes, convolved = Layer.of(call), [x.dtype for x in call.inputs[:2]], None
    if layer.groups == 1:
        convolved = _dense_conv(layer, dtypes, epilogue)
    elif layer.channels == layer.filters == 1:
        convolved = _depthwise_conv(layer, dtypes[0], epilogue)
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
    epilogue = Epilogue.of(formula, list(map(math.prod, groups)), call.outputs[0].dtype)
    if epilogue is None:
        return None
    return (_product if is_product else _convolution)(call, epilogue)


def _bind(call: Call, device: Device) -> Runner | None:
    return _bind_sums(call, None, device)


for _op in ("matmul_integer", "conv_integer"):
    builtin_kernel(_op, Kernel("cpu", ("cpu",), _bind, bind_fused=_bind_sums))
