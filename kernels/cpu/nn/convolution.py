"""Convolution, its transpose and their gradients, in float32 and up to three axes."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from opsreg.catalogue.nn.windows import WindowAxis
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import Call, Runner
from opsreg.core.spec import sizes_of
from opsreg.core.weights import is_weight, may_copy, prepared
from opsreg.formula.expr import Expr, input_at, rewrite

from ...common.results import c_ordered, copied_into
from ...portable.nn.convolution import spread
from ...portable.nn.windows import kernel_of
from ..arrays.half_precision import also_in_half
from ..arrays.strided_copy import dense
from ..conv.channels_last import is_channels_last, to_first, to_last
from ..conv.direct import Convolve, Layer, direct_conv, surely_fits
from ..conv.packed_weights import packed_convolution
from ..conv.weight_gradient import weight_gradient
from ..fusion.epilogue import NO_EPILOGUE, Epilogue
from ..product.float_gemm import is_tuned, vector_lanes


def _with_bias(epilogue: Epilogue, channels: int) -> Epilogue:
    """The epilogue that adds a bias first, and takes it as its first further operand."""
    shapes = [(1, channels, 1), *(each.shape for each in epilogue.operands)]
    return Epilogue.over(_after_bias(epilogue.post_op.expression), shapes, epilogue.scalars)


@lru_cache(maxsize=1024)
def _after_bias(expression: Expr) -> Expr:
    def shifted(leaf: Expr) -> Expr | None:
        if leaf.kind != "input":
            return None
        return input_at(leaf.value + 1) if leaf.value else leaf + input_at(1)

    return rewrite([expression], shifted)[0]


def _is_finite(weights: Array) -> Array:
    return np.isfinite(weights).all()


def _adjoint(layer: Layer, epilogue: Epilogue) -> Convolve | None:
    batch, groups, channels, filters, windows = layer
    swapped = layer._replace(channels=filters, filters=channels)
    convolve = direct_conv(swapped, epilogue, transposed=True)
    if convolve is None:
        return None

    def run(x: Array, weights: Array, y: Array, operands: Sequence[Array]) -> None:
        if prepared(weights, _is_finite) or _is_finite(weights):
            return convolve(x, weights, y, operands)
        # The kernel multiplies weights by the zeros around x too, which would now make NaN.
        shaped = weights.reshape(*weights.shape[:2], *kernel_of(windows))
        sums = QUIET.copy().run(spread, np, x, shaped, windows, groups).astype(FLOAT32)
        each = tuple(WindowAxis(axis.size, 1, axis.size) for axis in windows)
        identity = Layer(batch, groups * channels, 1, 1, each)
        finish = direct_conv(identity, epilogue, shares_weights=True)
        assert finish is not None
        return finish(sums, np.ones(1, FLOAT32), y, operands)

    return run


def _batch_last(layer: Layer) -> Layer | None:
    """The layer with its batch as a last spatial axis, if one image would not fill a vector."""
    batch, _, channels, filters, windows = layer
    is_tiny = math.prod(axis.count for axis in windows) < vector_lanes()
    if not (is_tiny and batch >= 4 and len(windows) < 3 and min(channels, filters) >= 16):
        return None
    return layer._replace(batch=1, windows=(*windows, WindowAxis(batch, 1, batch)))


def _with_batch_last(x: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(x, 0, -1)[None])


def _convolver(layer: Layer, is_adjoint: bool, epilogue: Epilogue) -> Convolve | None:
    make, moved = _adjoint if is_adjoint else direct_conv, _batch_last(layer)
    if moved is None or any(each.shape[0] * each.shape[2] > 1 for each in epilogue.operands):
        return make(layer, epilogue)
    convolve = make(moved, epilogue)
    if convolve is None:
        return None

    def run(x: Array, weights: Array, y: Array, operands: Sequence[Array]) -> None:
        results = np.empty((1, *y.shape[1:], len(y)), FLOAT32)
        convolve(_with_batch_last(x), weights, results, operands)
        y[...] = np.moveaxis(results[0], -1, 0)

    return run


@also_in_half("conv", "conv_transpose", fuses=True)
def _convolution(call: Call, formula: Call | None = None) -> Runner | None:
    batch, channels, *image = shape = sizes_of(call.outputs[0])
    epilogue = is_tuned(call) and Epilogue.of(formula, (batch, channels, math.prod(image)))
    if not epilogue:
        return None
    if call.inputs[2]:
        epilogue = _with_bias(epilogue, channels)
    is_transposed = call.op.name == "conv_transpose"
    layer = Layer.of(call, is_transposed)
    # The weights choose between two kernels, so each is planned when it is first needed.
    direct: Any = cache(lambda: _convolver(layer, is_transposed, epilogue))
    packed = cache(lambda: None if is_transposed else packed_convolution(layer, epilogue))

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, weights, *operands = [each for each in inputs if each is not None]
        # Along a single axis the rows are long, and the raw weights serve nearly as well.
        is_packed = may_copy(weights) if weights.ndim == 3 else is_weight(weights)
        if outs is None and is_packed and (convolved := packed()):
            return (convolved(x, weights, operands),)
        out = outs[0] if outs else None
        y = c_ordered(out, shape, FLOAT32)
        direct()(x, weights, y, operands)
        if outs is None and is_packed and is_channels_last(x):  # so that the graph has one layout
            return (to_first(dense(to_last(y))),)
        return (copied_into(y, out),)

    return run if (not is_transposed and surely_fits(layer)) or direct() else None


@also_in_half("_conv_dx")
def _dx(call: Call) -> Runner | None:
    is_transposed = call.attributes["transposed"]
    layer = Layer.of(call, is_transposed)
    convolve = _convolver(layer, not is_transposed, NO_EPILOGUE) if is_tuned(call) else None
    if convolve is None:
        return None

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        (x, weights, g), out = inputs, outs[0] if outs else None
        dx = c_ordered(out, x.shape, FLOAT32)
        convolve(np.ascontiguousarray(g), weights, dx, ())
        return (copied_into(dx, out),)

    return run


@also_in_half("_conv_dweights")
def _dweights(call: Call) -> Runner | None:
    is_transposed = call.attributes["transposed"]
    layer = Layer.of(call, is_transposed)
    moved = _batch_last(layer)
    correlate = weight_gradient(moved or layer) if is_tuned(call) else None
    if correlate is None:
        return None

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, weights, g = inputs
        pair = map(np.ascontiguousarray, (g, x) if is_transposed else (x, g))
        image, results = map(_with_batch_last, pair) if moved else pair
        dweights = QUIET.copy().run(correlate, image, results)
        return (copied_into(dweights.reshape(weights.shape), outs[0] if outs else None),)

    return run
