"""Random numbers. With a seed, every call gives the same result, on every device.

Those are drawn on the CPU. Without a seed they are drawn where the arrays are, which on a GPU saves
the upload.
"""

import math

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import INDEX_DTYPES
from opsreg.catalogue.composing import Tensor
from opsreg.catalogue.host_inputs import of_shape, shape_valid
from opsreg.core.dtypes import FLOATS, INTEGERS, NARROW_FLOATS, NUMBERS, compute_dtype
from opsreg.core.rules import differ
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("random")

_SEED = Attribute("seed", "int", None, "Makes the result repeatable. Its low 32 bits count.")
_FLOAT_DTYPE = Attribute("dtype", "dtype", "float32")
_SHAPE = Input("shape", INTEGERS, host=True)
_SOME_SHAPE = np.array([2, 3])


def bounds_valid(low: float, high: float) -> None:
    """low and high are finite, and low is not above high."""
    if not -math.inf < low <= high < math.inf:
        raise Mismatch("high", "finite bounds with low <= high", f"low {low} and high {high}")


family.declare(
    "random_uniform",
    "Numbers drawn evenly from low up to, but not including, high.",
    inputs=[_SHAPE],
    outputs=[Output("y", FLOATS)],
    attributes=[
        Attribute("low", "float", 0.0),
        Attribute("high", "float", 1.0),
        _FLOAT_DTYPE,
        _SEED,
    ],
    shapes={"shape": "rank"},
    dtype_of={"y": "dtype"},
    constraints=[shape_valid, bounds_valid],
    infer=of_shape,
    random=True,
    samples=[
        Sample(_SOME_SHAPE, low=-2, high=3, seed=1),
        Sample(_SOME_SHAPE, low=1, high=0, violates="bounds_valid"),
    ],
)

family.declare(
    "random_normal",
    "Numbers drawn from a normal distribution.",
    inputs=[_SHAPE],
    outputs=[Output("y", FLOATS)],
    attributes=[
        Attribute("mean", "float", 0.0),
        Attribute("scale", "float", 1.0, "The standard deviation.", range="[0, inf)"),
        _FLOAT_DTYPE,
        _SEED,
    ],
    shapes={"shape": "rank"},
    dtype_of={"y": "dtype"},
    constraints=[shape_valid],
    infer=of_shape,
    random=True,
    samples=[Sample(_SOME_SHAPE, mean=2, scale=0.5, dtype="float64", seed=1)],
)


family.declare(
    "bernoulli",
    "1 with probability p, else 0. A p below 0 or NaN counts as 0, and one above 1 as 1.",
    inputs=["p"],
    outputs=[Output("y", NUMBERS)],
    attributes=[Attribute("dtype", "dtype", None, "The result's dtype. By default, p's."), _SEED],
    shapes={"p": "*shape", "y": "*shape"},
    dtype_of={"y": "dtype p"},
    random=True,
    samples=[Sample(np.array([[0.0, 0.25], [0.75, 1.0]]), seed=1)],
)


def has_classes(logits: TensorSpec) -> None:
    """There is a class to draw."""
    if logits.shape[1] == 0:
        raise Mismatch("logits", "one class or more", f"shape {logits.shape}")


family.declare(
    "multinomial",
    "For each row of logits, classes drawn with replacement from the row's softmax.",
    inputs=[Input("logits", FLOATS, "Logarithms of the odds.")],
    outputs=[Output("y", INDEX_DTYPES)],
    attributes=[Attribute("sample_size", "int", 1), Attribute("dtype", "dtype", "int32"), _SEED],
    shapes={"logits": "batch classes", "y": "batch sample_size"},
    dtype_of={"y": "dtype"},
    ranges={"sample_size": "[0, inf)"},
    constraints=[has_classes],
    random=True,
    samples=[Sample((2, 5), sample_size=3, seed=1), Sample((2, 0), violates="has_classes")],
)


def settings_valid(ratio: TensorSpec | None, training: TensorSpec | None) -> None:
    """ratio and training hold one value each. In training, ratio is from 0 up to but not 1."""
    for name, spec in {"ratio": ratio, "training": training}.items():
        if spec is not None and differ(spec.size, 1):
            raise Mismatch(name, "one value", f"shape {spec.shape}")
    is_used = ratio is not None and (training is None or training.contents.item())
    if ratio is not None and is_used and not 0 <= ratio.contents.item() < 1:
        raise Mismatch("ratio", "a number from 0 up to but not 1", ratio.contents.item())


_DROPPABLE = FLOATS + NARROW_FLOATS


def _through_mask(
    x: Tensor, ratio: Tensor, training: Tensor, g: Tensor, *, mask: Tensor, seed: int | None
) -> Tensor:
    """It leaves ratio and training as arrays, which in an exported model only a run may know."""
    wide = compute_dtype(g.dtype)
    kept = 0.5 if ratio is None else 1 - ops.reshape(ratio, []).astype(wide)
    dx = ops.select(mask, g, 0) / kept
    return dx if training is None else ops.select(ops.reshape(training, []), dx, g)


family.declare(
    "dropout",
    """x * mask / (1 - ratio), and the mask, which is false with probability ratio.

    With a seed, the mask is `numpy.random.RandomState(seed).uniform(size=x.shape) >= ratio`. The
    gradient of a graph uses the mask that was drawn. A call of `dropout_bp` draws it again, so it
    needs a seed.
    """,
    inputs=[
        Input("x", _DROPPABLE),
        Input("ratio", _DROPPABLE, "0.5 unless given.", optional=True, host=True),
        Input("training", "bool", "If false, nothing is dropped.", optional=True, host=True),
    ],
    outputs=["y", "mask"],
    attributes=[_SEED],
    constraints=[settings_valid],
    shapes=dict.fromkeys(["x", "y", "mask"], "*shape"),
    dtype_of={"y": "x", "mask": "bool"},
    gradient=True,
    gradient_rule=_through_mask,
    random=True,
    samples=[
        Sample((3, 4), None, None, seed=1),
        Sample((3, 4), np.array(0.25), np.array(True), seed=2),
        Sample((3, 4), np.array(0.25), np.array(False)),
        Sample((3, 4), np.array(1.0), None, violates="settings_valid"),
    ],
)
