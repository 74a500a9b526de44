"""Quantization that stays in floats, for training a model that will be quantized."""

from typing import Any

import numpy as np

from opsreg.catalogue.checks import expect_shape
from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Sample
from opsreg.core.rules import require_broadcast_to
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("simulation")


def bounds_fit(x: TensorSpec, low: TensorSpec, high: TensorSpec) -> None:
    """low and high have one shape, which broadcasts to that of x."""
    require_broadcast_to("low", low.shape, x.shape)
    expect_shape("high", high, low.shape, "*low.shape")


def bits_valid(bits: int) -> None:
    """bits is from 2 to 16."""
    if not 2 <= bits <= 16:
        raise Mismatch("bits", "a number from 2 to 16", bits)


def g_like_x(x: TensorSpec, g: TensorSpec) -> None:
    """g has the shape of x."""
    expect_shape("g", g, x.shape, "*x.shape")


_BOUNDS = np.array([-0.6, -1.1], np.float32), np.array([0.9, 0.7], np.float32)
_ATTRIBUTES = [
    Attribute("bits", "int", 8),
    Attribute("narrow", "bool", False, "Leaves out the lowest level."),
]


def _samples(*upstream: Any) -> list[Sample]:
    return [
        Sample((3, 2), *_BOUNDS, *upstream, bits=4),
        Sample((3,), *_BOUNDS, *upstream, violates="bounds_fit"),
        Sample((3, 2), *_BOUNDS, *upstream, bits=1, violates="bits_valid"),
    ]


# Not a definition: fusing may change a rounding, and at a tie that would change the level.
family.declare(
    "fake_quantize",
    "x rounded, half up, to one of 2 ** bits even levels from about low to about high. "
    "The range is shifted so that 0 is a level. For training, see `fake_quantize_grad`.",
    inputs=["x", "low", "high"],
    attributes=_ATTRIBUTES,
    constraints=[bounds_fit, bits_valid],
    samples=_samples(),
)

family.declare(
    "fake_quantize_grad",
    "The straight-through estimate for `fake_quantize`: the gradient of its clipping alone.",
    inputs=["x", "low", "high", "g"],
    outputs=["dx", "dlow", "dhigh"],
    attributes=_ATTRIBUTES,
    constraints=[bounds_fit, bits_valid, g_like_x],
    infer=lambda x, low, high: (x, low, high),
    samples=[*_samples((3, 2)), Sample((3, 2), *_BOUNDS, (2,), violates="g_like_x")],
)
