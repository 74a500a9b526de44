"""Quantization that stays in floats, for training a model that will be quantized."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_shape
from opsreg.catalogue.composing import Tensor, rounded_once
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


def _grid(low: Tensor, high: Tensor, bits: int, narrow: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The lowest and highest levels and the step, with the range shifted so that 0 is a level."""
    low = ops.ensure(low, low < high, argument="low", expected="bounds with low < high")
    first, last = int(narrow), 2**bits - 1
    step = (high - low) / (last - first)
    zero = ops.clip(ops.floor(first - low / step + 0.5), first, last)
    return (first - zero) * step, (last - zero) * step, step


_BOUNDS = np.array([-0.6, -1.1], np.float32), np.array([0.9, 0.7], np.float32)


def _options(*upstream: tuple[int, ...]) -> Any:
    return {
        "attributes": [Attribute("narrow", "bool", False, "Leaves out the lowest level.")],
        "constraints": [bounds_fit, bits_valid],
        "gradient": False,
        "samples": [
            Sample((3, 2), *_BOUNDS, *upstream, bits=4),
            Sample((3,), *_BOUNDS, *upstream, violates="bounds_fit"),
            Sample((3, 2), *_BOUNDS, *upstream, bits=1, violates="bits_valid"),
        ],
    }


@family.define(**_options())
@rounded_once
def fake_quantize(x: Tensor, low: Tensor, high: Tensor, *, bits: int = 8, narrow: bool) -> Tensor:
    """x rounded, half up, to one of 2 ** bits even levels from about low to about high.

    The range is shifted so that 0 is a level. For training, see `fake_quantize_grad`.
    """
    lowest, highest, step = _grid(low, high, bits, narrow)
    return ops.floor((ops.clip(x, lowest, highest) - lowest) / step + 0.5) * step + lowest


@family.define(outputs=["dx", "dlow", "dhigh"], **_options((3, 2)))
@rounded_once
def fake_quantize_grad(
    x: Tensor, low: Tensor, high: Tensor, g: Tensor, *, bits: int = 8, narrow: bool
) -> Tensor:
    """The straight-through estimate for `fake_quantize`: the gradient of its clipping alone."""
    lowest, highest, _ = _grid(low, high, bits, narrow)
    return ops.clip_bp(x, lowest, highest, g)
