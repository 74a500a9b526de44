"""Quantization that stays in floats, for training a model that will be quantized."""

from typing import Any

import numpy as np

from opsreg.catalogue.checks import expect_shape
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


# Not a definition: fusing may change a rounding, and at a tie that would change the level.
family.declare(
    "fake_quantize",
    "x rounded, half up, to one of 2 ** bits even levels from about low to about high. "
    "The range is shifted so that 0 is a level. For training, see `fake_quantize_grad`.",
    inputs=["x", "low", "high"],
    attributes=_ATTRIBUTES,
    shapes={**_INPUTS, "y": "*shape"},
    dtype_of={"y": "x"},
    constraints=[bounds_alike],
    samples=_samples(),
)

family.declare(
    "fake_quantize_grad",
    "The straight-through estimate for `fake_quantize`: the gradient of its clipping alone.",
    inputs=["x", "low", "high", "g"],
    outputs=["dx", "dlow", "dhigh"],
    attributes=_ATTRIBUTES,
    shapes={**_INPUTS, "g": "*shape", "dx": "*shape"},
    dtype_of={"dx": "x", "dlow": "low", "dhigh": "high"},
    constraints=[bounds_alike],
    infer=lambda x, low, high: (x, low, high),
    samples=_samples((3, 2)),
)
