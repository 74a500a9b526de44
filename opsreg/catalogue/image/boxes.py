"""Ops that draw boxes, and that choose among boxes by given overlaps."""

import numpy as np

from opsreg.core.rules import exceeds
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("boxes")


def colours_fit(x: TensorSpec, colours: TensorSpec) -> None:
    """There is a colour or more, with a value for each channel."""
    if colours.shape[0] == 0 or exceeds(x.shape[3], colours.shape[1]):
        raise Mismatch("colours", f"rows of {x.shape[3]} or more", f"shape {colours.shape}")


_BOXES = np.array([[[0.125, 0.25, 0.875, 0.75], [-0.5, 0.5, 0.5, 1.0]]])

family.declare(
    "draw_boxes",
    "NHWC images with outlines one pixel wide. Box k has colour k, and the colours repeat.",
    inputs=[
        "x",
        Input("boxes", doc="y1, x1, y2 and x2, from 0 to 1. An inverted box is not drawn."),
        "colours",
    ],
    shapes={
        **dict.fromkeys(["x", "y"], "batch height width channels"),
        "boxes": "batch boxes 4",
        "colours": "colours values",
    },
    dtype_of={"y": "x"},
    constraints=[colours_fit],
    samples=[
        Sample((1, 6, 7, 3), _BOXES, (2, 4)),
        Sample((1, 6, 7, 3), _BOXES, (2, 2), violates="colours_fit"),
    ],
)


family.declare(
    "suppress_overlapping",
    "The boxes, best first, whose overlap with no better chosen box is above the threshold.",
    inputs=["overlaps", "scores"],
    outputs=[Output("chosen", "int64")],
    attributes=[
        Attribute("limit", "int", None, "The most boxes to choose.", range="[0, inf)"),
        Attribute("threshold", "float", 0.5),
        Attribute("least_score", "float", -np.inf, "A box must score above it."),
    ],
    shapes={"overlaps": "boxes boxes", "scores": "boxes", "chosen": "_"},
    cpu_only=True,
    samples=[Sample((5, 5), (5,), limit=3)],
)
