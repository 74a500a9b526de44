"""Object detection: pooling over regions, and choosing among overlapping boxes."""

import numpy as np

from opsreg.catalogue.checks import INDEX_DTYPES, expect_shape, not_below, one_number
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import INT64, INTEGERS, REALS
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import rank_is
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("detection")

_OUTPUT_SIZE = Attribute("output_size", "ints", (1, 1), "The bins of a region: height and width.")
_SPATIAL_SCALE = Attribute("spatial_scale", "float", 1.0, "Takes regions to the pixels of x.")


def output_size_valid(output_size: tuple[int, ...]) -> None:
    """output_size is a height and a width, each 1 or more."""
    if len(output_size) != 2 or min(output_size) < 1:
        raise Mismatch("output_size", "a height and a width, each 1 or more", output_size)


def regions_fit(rois: TensorSpec, batch_indices: TensorSpec) -> None:
    """rois has four coordinates for each region, and batch_indices one index."""
    expect_shape("rois", rois, (None, 4), "regions, 4")
    expect_shape("batch_indices", batch_indices, rois.shape[:1], "regions")


def _pooled(x: TensorSpec, rois: TensorSpec, output_size: tuple[int, ...]) -> TensorSpec:
    return TensorSpec((rois.shape[0], x.shape[1], *output_size), x.dtype)


_IMAGES = (2, 3, 6, 7)
_ROIS = np.array([[0.5, 1, 5.25, 4.5], [-2.5, 2.25, 8.5, 7], [3, 3, 3.25, 3]])
_INDICES = np.array([1, 0, 1])

family.declare(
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
    constraints=[rank_is("x", 4), regions_fit, output_size_valid, not_below("sampling_ratio", 0)],
    infer=_pooled,
    gradient=True,
    samples=[
        Sample(_IMAGES, _ROIS, _INDICES, output_size=(2, 3)),
        Sample(_IMAGES, _ROIS, _INDICES, mode="max", sampling_ratio=2, aligned=False),
        Sample(_IMAGES, _ROIS, _INDICES, output_size=(2, 2), spatial_scale=0.5, aligned=False),
        Sample((3, 6, 7), _ROIS, _INDICES, violates="x_rank"),
        Sample(_IMAGES, _ROIS, _INDICES[:2], violates="regions_fit"),
        Sample(_IMAGES, _ROIS, _INDICES, output_size=(2,), violates="output_size_valid"),
        Sample(_IMAGES, _ROIS, _INDICES, sampling_ratio=-1, violates="sampling_ratio_valid"),
    ],
)


def regions_have_indices(rois: TensorSpec) -> None:
    """rois has five columns."""
    expect_shape("rois", rois, (None, 5), "regions, 5")


_INDEXED_ROIS = np.column_stack([_INDICES, _ROIS])

family.declare(
    "max_roi_pool",
    """The maximum of x, of shape (batch, channels, height, width), in each bin of each region.

    Corners are rounded to whole pixels and belong to the region. A bin outside x gives 0.
    """,
    inputs=["x", Input("rois", doc="Rows of the image's index, x1, y1, x2, y2.")],
    attributes=[_OUTPUT_SIZE, _SPATIAL_SCALE],
    constraints=[rank_is("x", 4), regions_have_indices, output_size_valid],
    infer=_pooled,
    gradient=True,
    samples=[
        Sample(_IMAGES, _INDEXED_ROIS, output_size=(2, 5)),
        Sample(_IMAGES, _INDEXED_ROIS, spatial_scale=0.5),
        Sample((3, 6, 7), _INDEXED_ROIS, violates="x_rank"),
        Sample(_IMAGES, _ROIS, violates="regions_have_indices"),
        Sample(_IMAGES, _INDEXED_ROIS, output_size=(0, 1), violates="output_size_valid"),
    ],
)


def scores_match_boxes(boxes: TensorSpec, scores: TensorSpec) -> None:
    """boxes is (batch, boxes, 4), and scores is (batch, classes, boxes)."""
    expect_shape("boxes", boxes, (None, None, 4), "batch, boxes, 4")
    expect_shape("scores", scores, (boxes.shape[0], None, boxes.shape[1]), "batch, classes, boxes")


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
    constraints=[
        scores_match_boxes,
        one_number("max_per_class"),
        iou_threshold_valid,
        one_number("score_threshold"),
    ],
    infer=lambda: TensorSpec((None, 3), INT64),
    samples=[
        Sample(_BOXES, _SCORES, None, None, None),
        Sample(_BOXES, _SCORES, np.array(3), np.array(0.25), np.array(-0.5), centered=True),
        Sample(_BOXES, (2, 3, 8), None, None, None, violates="scores_match_boxes"),
        Sample(_BOXES, _SCORES, np.array([1, 2]), None, None, violates="max_per_class_valid"),
        Sample(_BOXES, _SCORES, None, np.array(1.5), None, violates="iou_threshold_valid"),
        Sample(_BOXES, _SCORES, None, None, np.zeros(2), violates="score_threshold_valid"),
    ],
)
