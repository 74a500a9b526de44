"""GridSample, AffineGrid and DeformConv."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.core.rules import shapes_differ
from opsreg.onnx.converters import OnnxNode, converts, maps

maps("AffineGrid", "affine_grid", align_corners="align_corners")


@converts("GridSample")
def grid_sample(node: OnnxNode) -> Any:
    return node.emit(
        "grid_sample",
        *node.inputs,
        mode=node["mode"].removeprefix("bi"),  # before opset 20: bilinear and bicubic
        padding=node["padding_mode"],
        align_corners=node["align_corners"],
    )


@converts("DeformConv")
def deform_conv(node: OnnxNode) -> Any:
    stated, kernel = node["kernel_shape"], node.inputs[1].shape[2:]
    if stated is not None and shapes_differ(stated, kernel):
        raise Mismatch("kernel_shape", f"{kernel}, as in the weights", stated)
    return node.emit(
        "deform_conv",
        *node.inputs,
        strides=node["strides"],
        dilations=node["dilations"],
        pads=node["pads"],
        groups=node["group"],
        offset_groups=node["offset_group"],
    )
