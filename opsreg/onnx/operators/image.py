"""ONNX's operators that decode, resize and sample images, and detection."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.core.rules import shapes_differ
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


@converts("ImageDecoder")
def decode_image(node: OnnxNode) -> Any:
    return node.emit("decode_image", *node.inputs, pixel_format=node["pixel_format"].lower())


# Resize, and Upsample before it.


@converts("Resize", since=11)
def resize(node: OnnxNode) -> Any:
    x, roi, scales, sizes = node.inputs
    coordinates = node["coordinate_transformation_mode"]
    return node.emit(
        "resize",
        x,
        sizes,
        scales,
        roi if coordinates == "tf_crop_and_resize" else None,
        axes=node["axes"],
        mode=node["mode"],
        coordinates=coordinates,
        nearest_mode=node["nearest_mode"],
        aspect_ratio=node["keep_aspect_ratio_policy"],
        antialias=node["antialias"],
        exclude_outside=node["exclude_outside"],
        cubic_coefficient=node["cubic_coeff_a"],
        extrapolation_value=node["extrapolation_value"],
    )


@converts("Resize", until=10)
@converts("Upsample")
def resize_from_the_corner(node: OnnxNode) -> Any:
    scales = node.input(1)
    if scales is None:
        listed = node["scales"] or (1, 1, node["height_scale"], node["width_scale"])
        scales = node.constant(listed, "float32")
    return node.emit(
        "resize",
        node.inputs[0],
        None,
        scales,
        mode="linear" if node["mode"] == "bilinear" else node["mode"],
        coordinates="asymmetric",
        nearest_mode="legacy",
    )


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
