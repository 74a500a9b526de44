"""Object detection: pooling over regions, and choosing among overlapping boxes."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import INDEX_DTYPES, one_number
from opsreg.catalogue.composing import Tensor, added_along
from opsreg.catalogue.derived_rules import declare_with_derived_rule
from opsreg.catalogue.image import sampling_in_ops
from opsreg.core.dtypes import INT64, INTEGERS, REALS
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("detection")

_OUTPUT_SIZE = Attribute("output_size", "ints", (1, 1), "Bins: height, width.", range="[1, inf)")
_SPATIAL_SCALE = Attribute("spatial_scale", "float", 1.0, "Takes regions to the pixels of x.")


def output_size_valid(output_size: tuple[int, ...]) -> None:
    """output_size is a height and a width."""
    if len(output_size) != 2:
        raise Mismatch("output_size", "a height and a width", output_size)


_POOLED = {"x": "batch channels height width", "y": "regions channels *output_size"}
_IMAGES = (2, 3, 6, 7)
_ROIS = np.array([[0.5, 1, 5.25, 4.5], [-2.5, 2.25, 8.5, 7], [3, 3, 3.25, 3]])
_INDICES = np.array([1, 0, 1])

declare_with_derived_rule(
    family,
    "roi_align",
    """Pools bilinear samples of x, of shape (batch, channels, height, width), over regions' bins.

    A sample more than a pixel outside x is 0. As in ONNX's own tests and runtimes, "max" takes the
    largest of the samples' weighted neighbours, not of their sums.
    Regions must be finite, and have at most 2**24 samples each.
    """,
    inputs=[
        "x",
        Input("rois", doc="Rows of x1, y1, x2, y2."),
        Input("batch_indices", INDEX_DTYPES, "The image of each region."),
    ],
    attributes=[
        _OUTPUT_SIZE,
        _SPATIAL_SCALE,
        Attribute("mode", "str", "avg", choices=["avg", "max"]),
        Attribute("sampling_ratio", "int", 0, "Samples along a bin's side. 0 is one a pixel."),
        Attribute(
            "aligned", "bool", True, "Shift by half a pixel. If not, regions are 1 or more across."
        ),
    ],
    ranges={"sampling_ratio": "[0, inf)"},
    shapes={**_POOLED, "rois": "regions 4", "batch_indices": "regions"},
    dtype_of={"y": "x"},
    constraints=[output_size_valid],
    in_ops=sampling_in_ops.roi_align,
    samples=[
        Sample(_IMAGES, _ROIS, _INDICES, output_size=(2, 3)),
        Sample(_IMAGES, _ROIS, _INDICES, mode="max", sampling_ratio=2, aligned=False),
        Sample(_IMAGES, _ROIS, _INDICES, output_size=(2, 2), spatial_scale=0.5, aligned=False),
        Sample(_IMAGES, _ROIS, _INDICES, output_size=(2,), violates="output_size_valid"),
    ],
)


_max_roi_places = family.declare(
    "_max_roi_places",
    "Where in the flattened x each bin's first maximum is. For a bin outside x, the size of x.",
    inputs=["x", "rois"],
    outputs=[Output("places", "int64")],
    attributes=[_OUTPUT_SIZE, _SPATIAL_SCALE],
    infer=lambda x, rois, output_size: TensorSpec((rois.shape[0], x.shape[1], *output_size), INT64),
)


def _max_gradient(x: Tensor, rois: Tensor, g: Tensor, **attributes: Any) -> tuple[Tensor, None]:
    """Corners are rounded, so they have no slope."""
    sums = added_along(g, _max_roi_places(x, rois, **attributes), [math.prod(x.shape) + 1], 0)
    return ops.reshape(sums[:-1], list(x.shape)), None


_INDEXED_ROIS = np.column_stack([_INDICES, _ROIS])

family.declare(
    "max_roi_pool",
    """The maximum of x, of shape (batch, channels, height, width), in each bin of each region.

    Corners are rounded to whole pixels and belong to the region. A bin outside x gives 0.
    """,
    inputs=["x", Input("rois", doc="Rows of the image's index, x1, y1, x2, y2.")],
    attributes=[_OUTPUT_SIZE, _SPATIAL_SCALE],
    shapes={**_POOLED, "rois": "regions 5"},
    dtype_of={"y": "x"},
    constraints=[output_size_valid],
    gradient_rule=_max_gradient,
    samples=[
        Sample(_IMAGES, _INDEXED_ROIS, output_size=(2, 5)),
        Sample(_IMAGES, _INDEXED_ROIS, spatial_scale=0.5),
        Sample(_IMAGES, _INDEXED_ROIS, output_size=(1, 1, 1), violates="output_size_valid"),
    ],
)


def iou_threshold_valid(iou_threshold: TensorSpec | None) -> None:
    """iou_threshold is one number from 0 to 1."""
    if iou_threshold is None:
        return
    if iou_threshold.contents.size != 1 or not 0 <= iou_threshold.contents.item() <= 1:
        raise Mismatch("iou_threshold", "one number from 0 to 1", iou_threshold.contents.tolist())


_BOXES, _SCORES = (2, 9, 4), (2, 3, 9)

family.declare(
    "non_max_suppression",
    """Rows of (image, class, box) for the boxes that no better one of their class overlaps.

    Boxes are taken from the highest score down, and of equal scores the first. One is dropped if
    its intersection over union with a box already taken is above iou_threshold, or its score is NaN
    or below score_threshold. The choice is sequential, so it is made on the CPU on any device.
    """,
    inputs=[
        Input("boxes", doc="Two opposite corners for each: y1, x1, y2, x2."),
        "scores",
        Input("max_per_class", INTEGERS, "No limit if absent.", optional=True, host=True),
        Input("iou_threshold", REALS, "0 if absent.", optional=True, host=True),
        Input("score_threshold", REALS, optional=True, host=True),
    ],
    outputs=[Output("selected", [INT64])],
    attributes=[Attribute("centered", "bool", False, "A box is its centre, then its extents.")],
    shapes={"boxes": "batch boxes 4", "scores": "batch classes boxes", "selected": "_ 3"},
    constraints=[one_number("max_per_class"), iou_threshold_valid, one_number("score_threshold")],
    samples=[
        Sample(_BOXES, _SCORES, None, None, None),
        Sample(_BOXES, _SCORES, np.array(3), np.array(0.25), np.array(-0.5), centered=True),
        Sample(_BOXES, _SCORES, np.array([1, 2]), None, None, violates="max_per_class_valid"),
        Sample(_BOXES, _SCORES, None, np.array(1.5), None, violates="iou_threshold_valid"),
        Sample(_BOXES, _SCORES, None, None, np.zeros(2), violates="score_threshold_valid"),
    ],
)
