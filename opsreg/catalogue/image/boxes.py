"""Ops that draw boxes, and that choose among boxes by given overlaps."""

import numpy as np

from opsreg.catalogue.checks import expect_shape, not_below
from opsreg.catalogue.parts import exceeds
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import INT64
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import rank_is
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("boxes")


def boxes_and_colours_fit(x: TensorSpec, boxes: TensorSpec, colours: TensorSpec) -> None:
    """Each image has its boxes, and there is a colour or more, with a value for each channel."""
    expect_shape("boxes", boxes, (x.shape[0], None, 4), "batch, boxes, 4")
    if colours.rank != 2 or colours.shape[0] == 0 or exceeds(x.shape[3], colours.shape[1]):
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
    constraints=[rank_is("x", 4), boxes_and_colours_fit],
    samples=[
        Sample((1, 6, 7, 3), _BOXES, (2, 4)),
        Sample((6, 7, 3), _BOXES, (2, 3), violates="x_rank"),
        Sample((1, 6, 7, 3), _BOXES, (2, 2), violates="boxes_and_colours_fit"),
    ],
)


def an_overlap_for_each_pair(overlaps: TensorSpec, scores: TensorSpec) -> None:
    """scores is a vector, and overlaps has a row and a column for each."""
    expect_shape("scores", scores, (None,), "boxes")
    expect_shape("overlaps", overlaps, scores.shape * 2, "boxes, boxes")


family.declare(
    "suppress_overlapping",
    "The boxes, best first, whose overlap with no better chosen box is above the threshold.",
    inputs=["overlaps", "scores"],
    outputs=[Output("chosen", "int64")],
    attributes=[
        Attribute("limit", "int", None, "The most boxes to choose."),
        Attribute("threshold", "float", 0.5),
        Attribute("least_score", "float", -np.inf, "A box must score above it."),
    ],
    constraints=[an_overlap_for_each_pair, not_below("limit", 0)],
    infer=lambda: TensorSpec((None,), INT64),
    cpu_only=True,
    samples=[
        Sample((5, 5), (5,), limit=3),
        Sample((2, 3), (2,), violates="an_overlap_for_each_pair"),
        Sample((2, 2), (2,), limit=-1, violates="limit_valid"),
    ],
)
