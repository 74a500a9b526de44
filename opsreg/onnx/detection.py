"""RoiAlign, MaxRoiPool and NonMaxSuppression."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, converts, maps

maps("MaxRoiPool", "max_roi_pool", output_size="pooled_shape", spatial_scale="spatial_scale")


@converts("RoiAlign")
def roi_align(node: OnnxNode) -> Any:
    coordinates = node.get("coordinate_transformation_mode", "output_half_pixel")  # opset 10's
    if coordinates not in ("half_pixel", "output_half_pixel"):
        expected = "'half_pixel' or 'output_half_pixel'"
        raise Mismatch("coordinate_transformation_mode", expected, repr(coordinates))
    return node.emit(
        "roi_align",
        *node.inputs,
        output_size=(node["output_height"], node["output_width"]),
        spatial_scale=node["spatial_scale"],
        mode=node["mode"],
        sampling_ratio=node["sampling_ratio"],
        aligned=coordinates == "half_pixel",
    )


@converts("NonMaxSuppression")
def non_max_suppression(node: OnnxNode) -> Any:
    boxes, scores, limit, *thresholds = node.inputs
    return node.emit(
        "non_max_suppression",
        boxes,
        scores,
        node.constant(0) if limit is None else limit,
        *thresholds,
        centered=node["center_point_box"],
    )
