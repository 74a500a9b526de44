"""Convolution, its transpose and their gradients, in float32 and up to three axes."""

import math
from collections.abc import Sequence

import numpy as np

from opsreg.catalogue.nn.windows import Sliding, WindowAxis
from opsreg.core.dtypes import FLOAT32, FLOAT64, Array
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.core.weights import prepared
from opsreg.formula.expr import Expr, input_at, rewrite

from ..common.elementwise import Elementwise
from ..common.layout import Strided
from ..common.lines import c_ordered, copied_into
from ..portable.nn.convolution import spread
from .half import also_in_half
from .product import NO_EPILOGUE, Epilogue, is_tuned
from .rows import Step
from .stencil import Convolve, Layer, stencil
from .tiles import ITEM, Tail
from .weight_gradient import weight_gradient


def _is_transposed(call: Call) -> bool:
    return call.op.name.startswith("conv_transpose")


def _layer(call: Call) -> Layer:
    """The plain convolution that has the call's weights. A transposed one is its adjoint."""
    (batch, _, *image), (outputs, channels, *kernel) = map(sizes_of, call.inputs[:2])
    sliding, groups = Sliding.of(call.attributes), call.attributes["group"]
    windows = (sliding.onto if _is_transposed(call) else sliding.over)(image, kernel)
    return Layer(batch, groups, channels, outputs // groups, windows)


def _with_bias(epilogue: Epilogue | None, channels: int) -> Epilogue:
    """The epilogue that adds a bias first, and takes it as its first further operand."""
    tail, scalars, operands = epilogue or NO_EPILOGUE

    def shifted(leaf: Expr) -> Expr | None:
        if leaf.kind != "input":
            return None
        return input_at(leaf.value + 1) if leaf.value else leaf + input_at(1)

    (expression,) = rewrite([tail.expression], shifted)
    return Epilogue(
        Tail(expression, (Step.BROADCAST, *tail.steps), tail.scalar_count),
        scalars,
        [Strided.dense((1, channels, 1), ITEM), *operands],
    )


def _is_finite(weights: Array) -> Array:
    return np.isfinite(weights).all()


def _adjoint(layer: Layer, epilogue: Epilogue | None = None) -> Convolve | None:
    batch, groups, channels, filters, windows = layer
    convolve = stencil(Layer(batch, groups, filters, channels, windows), epilogue, transposed=True)
    if convolve is None:
        return None

    def run(x: Array, weights: Array, y: Array, operands: Sequence[Array]) -> None:
        if prepared(weights, _is_finite) or _is_finite(weights):
            return convolve(x, weights, y, operands)
        # The kernel multiplies weights by the zeros around x too, which would now make NaN.
        sums = QUIET.copy().run(spread, np, x, weights, windows, groups).astype(FLOAT32)
        each = tuple(WindowAxis(axis.size, 1, axis.size) for axis in windows)
        finish = stencil(Layer(batch, groups * channels, 1, 1, each), epilogue, shares_weights=True)
        assert finish is not None
        return finish(sums, np.ones(1, FLOAT32), y, operands)

    return run


def _bind_fused(call: Call, formula: Call | None, device: Device) -> Runner | None:
    if not is_tuned(call):
        return None
    batch, channels, *image = shape = sizes_of(call.outputs[0])
    groups = [(batch,), (channels,), (math.prod(image),)]
    epilogue = Epilogue.of(Elementwise.of(formula), groups) if formula else None
    if formula and not epilogue:
        return None
    if call.inputs[2]:
        epilogue = _with_bias(epilogue, channels)
    convolve = (_adjoint if _is_transposed(call) else stencil)(_layer(call), epilogue)
    if convolve is None:
        return None

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, weights, *operands = [each for each in inputs if each is not None]
        out = outs[0] if outs else None
        y = c_ordered(np, out, shape, FLOAT32)
        convolve(x, weights, y, operands)
        return (copied_into(y, out),)

    return run


def _bind(call: Call, device: Device) -> Runner | None:
    return _bind_fused(call, None, device)


def _bias_gradient(g: Array) -> Array:
    """NumPy sums along a dense axis pairwise."""
    return g.reshape(*g.shape[:2], -1).sum(2).sum(0, FLOAT64).astype(FLOAT32)


def _bind_gradient(call: Call, device: Device) -> Runner | None:
    if not is_tuned(call):
        return None
    layer, is_transposed = _layer(call), _is_transposed(call)
    of_x, of_weights = (stencil if is_transposed else _adjoint)(layer), weight_gradient(layer)
    if of_x is None or of_weights is None:
        return None

    def compute(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, weights, bias, g = inputs
        x, g = np.ascontiguousarray(x), np.ascontiguousarray(g)
        dx = c_ordered(np, outs[0] if outs else None, x.shape, FLOAT32)
        of_x(g, weights, dx, ())
        dweights = of_weights(g, x) if is_transposed else of_weights(x, g)
        results = (
            dx,
            dweights.reshape(weights.shape),
            *([] if bias is None else [_bias_gradient(g)]),
        )
        return tuple(map(copied_into, results, outs)) if outs else results

    return lambda inputs, outs: QUIET.copy().run(compute, inputs, outs)


for _op in ("conv", "conv_transpose"):
    builtin_kernel(_op, Kernel("cpu", ("cpu",), also_in_half(_bind), bind_fused=_bind_fused))
    builtin_kernel(f"{_op}_bp", Kernel("cpu", ("cpu",), also_in_half(_bind_gradient)))
