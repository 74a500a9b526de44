"""Quantization that stays in floats, for training a model that will be quantized."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_shape
from opsreg.catalogue.composing import Tensor, as_dtype_of, summed_like
from opsreg.core.dtypes import compute_dtype
from opsreg.declaring import Attribute, Family, Sample, TensorSpec

family = Family("simulation")


def bounds_alike(low: TensorSpec, high: TensorSpec) -> None:
    """low and high have one shape."""
    expect_shape("high", high, low.shape, "*low.shape")


_BOUNDS = np.array([-0.6, -1.1], np.float32), np.array([0.9, 0.7], np.float32)
_INPUTS = {"x": "*shape", "low": "*#shape", "high": "*#shape"}
_ATTRIBUTES = [
    Attribute("bits", "int", 8, range="[2, 16]"),
    Attribute("narrow", "bool", False, "Leaves out the lowest level."),
]


def _samples(*upstream: Any) -> list[Sample]:
    return [
        Sample((3, 2), *_BOUNDS, *upstream, bits=4),
        Sample((3, 2), (2,), (1,), *upstream, violates="bounds_alike"),
    ]


def _grid(x: Tensor, low: Tensor, high: Tensor, bits: int, narrow: bool) -> tuple[Tensor, ...]:
    """x widened, the lowest and highest levels, and the step, each rounded as in TensorFlow."""
    x, low, high = (as_dtype_of(each, compute_dtype(x.dtype)) for each in (x, low, high))
    low = ops.ensure(low, low < high, argument="low, high", expected="bounds with low < high")
    first, last = int(narrow), 2**bits - 1
    step = (high - low) / (last - first)
    zero = ops.clip(ops.floor(first - low / step + 0.5), first, last)
    return x, (first - zero) * step, (last - zero) * step, step


@family.define(
    attributes=_ATTRIBUTES,
    shapes={**_INPUTS, "y": "*shape"},
    dtype_of={"y": "x"},
    constraints=[bounds_alike],
    gradient=False,
    samples=_samples(),
)
def fake_quantize(x: Tensor, low: Tensor, high: Tensor, **levels: Any) -> Tensor:
    """x rounded, half up, to one of 2 ** bits even levels from about low to about high.

    The range is shifted so that 0 is a level. For training, see `fake_quantize_grad`.
    """
    wide, lowest, highest, step = _grid(x, low, high, **levels)
    level = ops.floor((ops.clip(wide, lowest, highest) - lowest) / step + 0.5)
    return as_dtype_of(level * step + lowest, x.dtype)


@family.define(
    outputs=["dx", "dlow", "dhigh"],
    attributes=_ATTRIBUTES,
    shapes={**_INPUTS, "g": "*shape", "dx": "*shape"},
    dtype_of={"dx": "x", "dlow": "low", "dhigh": "high"},
    constraints=[bounds_alike],
    gradient=False,
    samples=_samples((3, 2)),
)
def fake_quantize_grad(x: Tensor, low: Tensor, high: Tensor, g: Tensor, **levels: Any) -> Tensor:
    """The straight-through estimate for `fake_quantize`: the gradient of its clipping alone."""
    wide, lowest, highest, _ = _grid(x, low, high, **levels)
    below, above = wide < lowest, wide > highest
    return (
        as_dtype_of(ops.select(below | above, 0, g), x.dtype),
        as_dtype_of(summed_like(ops.select(below, g, 0), low), low.dtype),
        as_dtype_of(summed_like(ops.select(above, g, 0), high), high.dtype),
    )
