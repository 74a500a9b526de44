"""ONNX's operators that decode, resize and sample images, and detection."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, INTEGERS
from opsreg.core.errors import Mismatch
from opsreg.core.rules import shapes_differ
from opsreg.onnx.converters import OnnxNode, Value, converts, maps
from opsreg.onnx.forms import OpNode, exports, known_dtype, require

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


@exports("roi_align", "RoiAlign")
def export_roi_align(node: OpNode) -> Any:
    coordinates = "half_pixel" if node["aligned"] else "output_half_pixel"
    require(node.opset >= 16, "RoiAlign has other coordinates before opset 16")
    return node.onnx(
        "RoiAlign",
        *node.inputs,
        output_height=node["output_size"][0],
        output_width=node["output_size"][1],
        coordinate_transformation_mode=coordinates,
        **{name: node[name] for name in ("spatial_scale", "mode", "sampling_ratio")},
    )


@exports("non_max_suppression", "NonMaxSuppression")
def export_non_max_suppression(node: OpNode) -> Any:
    boxes, scores, limit, *thresholds = node.inputs
    return node.onnx(
        "NonMaxSuppression",
        node.cast(boxes, FLOAT32),
        node.cast(scores, FLOAT32),
        [2**31 - 1] if limit is None else node.vector(limit),
        *(node.cast(node.vector(each), FLOAT32) for each in thresholds),
        center_point_box=node["centered"],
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


@exports("decode_image", "ImageDecoder")
def export_decode_image(node: OpNode) -> Any:
    name = node["pixel_format"]
    spelt = name.title() if name == "grayscale" else name.upper()
    return node.onnx("ImageDecoder", *node.inputs, pixel_format=spelt)


# Resize, and Upsample before it.

_RESIZING = {
    "axes": "axes",
    "mode": "mode",
    "coordinates": "coordinate_transformation_mode",
    "nearest_mode": "nearest_mode",
    "aspect_ratio": "keep_aspect_ratio_policy",
    "antialias": "antialias",
    "exclude_outside": "exclude_outside",
    "cubic_coefficient": "cubic_coeff_a",
    "extrapolation_value": "extrapolation_value",
}


@converts("Resize", since=11)
def resize(node: OnnxNode) -> Any:
    x, roi, scales, sizes = node.inputs
    options = {ours: node[theirs] for ours, theirs in _RESIZING.items()}
    is_cropping = options["coordinates"] == "tf_crop_and_resize"
    return node.emit("resize", x, sizes, scales, roi if is_cropping else None, **options)


@exports("resize", "Resize")
def export_resize(node: OpNode) -> Any:
    x, *rest = node.inputs
    sizes, scales, roi = (None if v is None or getattr(v.spec, "size", 1) == 0 else v for v in rest)
    options = dict(node.attributes)
    since = {"half_pixel_symmetric": 19, "tf_half_pixel_for_nn": np.inf}.get(node["coordinates"], 0)
    require(node.opset >= since, f"Resize has no {node['coordinates']}")
    if node["axes"] == ():
        return x
    if node["nearest_mode"] == "legacy":
        options["nearest_mode"] = _legacy_rounding(node, scales)
    if node["coordinates"] != "tf_crop_and_resize":
        roi = None
    elif roi is None:
        count = x.rank if node["axes"] is None else len(node["axes"])
        roi = node.constant([0] * count + [1] * count, FLOAT32)
    attributes = {theirs: options[ours] for ours, theirs in _RESIZING.items()}
    roi, scales = (node.cast(each, FLOAT32) for each in (roi, scales))
    dtype = known_dtype(x)
    if node["mode"] == "nearest" or dtype is None or dtype not in INTEGERS:
        return node.onnx("Resize", x, roi, scales, sizes, **attributes)
    require(dtype.itemsize <= 2, "runtimes truncate interpolated integers")
    y = node.onnx(
        "Round", node.onnx("Resize", node.cast(x, FLOAT32), roi, scales, sizes, **attributes)
    )
    return node.emit("clip", y, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _legacy_rounding(node: OpNode, scales: Value | None) -> str:
    if node["mode"] != "nearest":
        return "floor"
    require(scales is not None, "legacy rounding needs scales")
    factors = scales.contents  # type: ignore[union-attr]
    require((factors >= 1).all() or (factors <= 1).all(), "Resize rounds every axis alike")
    return "floor" if (factors >= 1).all() else "ceil"


@converts("Resize", until=10)
@converts("Upsample")
def resize_from_the_corner(node: OnnxNode) -> Any:
    """Upsample cannot shrink, so its rounding is known even where its scales are not."""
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
        nearest_mode="legacy" if node.op_type == "Resize" or scales.is_constant else "floor",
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


@exports("grid_sample", "GridSample")
def export_grid_sample(node: OpNode) -> Any:
    (x, grid), mode = node.inputs, node["mode"]
    require(node.opset >= 20 or x.rank == 4, "GridSample is for images alone before opset 20")
    return node.onnx(
        "GridSample",
        x,
        grid,
        mode=mode if node.opset >= 20 or mode == "nearest" else f"bi{mode}",
        padding_mode=node["padding"],
        align_corners=node["align_corners"],
    )


@exports("deform_conv", "DeformConv")
def export_deform_conv(node: OpNode) -> Any:
    window = {name: node[name] for name in ("strides", "dilations", "pads")}
    groups = {"group": node["groups"], "offset_group": node["offset_groups"]}
    return node.onnx("DeformConv", *node.inputs, **window, **groups)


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
