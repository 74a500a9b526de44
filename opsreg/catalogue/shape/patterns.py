"""Arrays made from a few numbers: evenly spaced values, and bands of ones."""

import numpy as np

from opsreg.catalogue.host_inputs import host_integers, of_shape, sizes_in
from opsreg.core.dtypes import NUMBERS, REALS
from opsreg.declaring import Attribute, Family, Mismatch, Output, Sample, TensorSpec

family = Family("patterns")

_DTYPE = Attribute("dtype", "dtype", "float32")


def shape_of_matrices(shape: TensorSpec) -> None:
    """shape holds two sizes or more."""
    if len(sizes_in(shape, "shape")) < 2:
        raise Mismatch("shape", "two sizes or more", shape.contents.tolist())


family.declare(
    "band_mask",
    "Matrices with ones where column - row is from `lowest` to `highest`, and zeros elsewhere.",
    inputs=[host_integers("shape")],
    outputs=[Output("y", NUMBERS)],
    attributes=[
        Attribute("lowest", "int", None, "None is no limit."),
        Attribute("highest", "int", None, "None is no limit."),
        _DTYPE,
    ],
    shapes={"shape": "rank"},
    dtype_of={"y": "dtype"},
    constraints=[shape_of_matrices],
    infer=of_shape,
    samples=[Sample(np.array([2, 3, 4]), lowest=-1, highest=0)],
)

family.declare(
    "linspace",
    "`count` evenly spaced numbers from `start` to `stop`, both included.",
    inputs=[],
    outputs=[Output("y", REALS)],
    attributes=[
        Attribute("start", "float"),
        Attribute("stop", "float"),
        Attribute("count", "int", range="[0, inf)"),
        _DTYPE,
    ],
    shapes={"y": "count"},
    dtype_of={"y": "dtype"},
    samples=[Sample(start=1, stop=-2, count=5)],
)
