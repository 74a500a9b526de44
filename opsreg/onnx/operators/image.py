"""ONNX's operators that decode, resize and sample images, and detection."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, INT64, INTEGERS, compute_dtype
from opsreg.core.rules import normal_axes
from opsreg.onnx.converters import OnnxNode, Spelt, Value, converts, maps
from opsreg.onnx.forms import OpNode, exports, has_dtype, require

maps("MaxRoiPool", "max_roi_pool", output_size="pooled_shape")
maps("NonMaxSuppression", "non_max_suppression", centered="center_point_box")
maps("AffineGrid", "affine_grid")
maps("GridSample", "grid_sample", padding="padding_mode")
maps(
    "RoiAlign",
    "roi_align",
    aligned=Spelt(
        "coordinate_transformation_mode",
        {None: False, "output_half_pixel": False, "half_pixel": True},  # opset 10 has none
        only=True,
    ),
)
maps(
    "ImageDecoder",
    "decode_image",
    pixel_format=Spelt("pixel_format", {"RGB": "rgb", "BGR": "bgr", "Grayscale": "grayscale"}),
)
maps(
    "Resize",
    "resize",
    coordinates="coordinate_transformation_mode",
    aspect_ratio="keep_aspect_ratio_policy",
    cubic_coefficient="cubic_coeff_a",
)


@converts("RoiAlign")
def roi_align(node: OnnxNode) -> Any:
    return node.mapped(output_size=(node["output_height"], node["output_width"]))


@exports("roi_align")
def export_roi_align(node: OpNode) -> Any:
    require(node.opset >= 16, "RoiAlign has other coordinates before opset 16")
    height, width = node["output_size"]
    return node.mapped(output_size=None, output_height=height, output_width=width)


@converts("NonMaxSuppression")
def non_max_suppression(node: OnnxNode) -> Any:
    boxes, scores, limit, *thresholds = node.inputs
    return node.mapped(boxes, scores, node.constant(0) if limit is None else limit, *thresholds)


@exports("non_max_suppression")
def export_non_max_suppression(node: OpNode) -> Any:
    boxes, scores, limit, *thresholds = node.inputs
    boxes, scores, *thresholds = (node.cast(x, FLOAT32) for x in (boxes, scores, *thresholds))
    return node.mapped(boxes, scores, [2**31 - 1] if limit is None else limit, *thresholds)


@converts("GridSample")
def grid_sample(node: OnnxNode) -> Any:
    """Before opset 20 the modes were called bilinear and bicubic."""
    return node.mapped(mode=node["mode"].removeprefix("bi"))


@exports("grid_sample")
def export_grid_sample(node: OpNode) -> Any:
    require(node.opset >= 20 or node.inputs[0].rank == 4, "GridSample is 2-D before opset 20")
    mode = node["mode"]
    return node.mapped(mode=mode if node.opset >= 20 or mode == "nearest" else f"bi{mode}")


@converts("Resize", since=11)
def resize(node: OnnxNode) -> Any:
    x, roi, scales, sizes = node.inputs
    is_cropping = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    return node.mapped(x, sizes, scales, roi if is_cropping else None)


@exports("resize")
def export_resize(node: OpNode) -> Any:
    x, *rest = node.inputs
    sizes, scales, roi = (None if v is None or getattr(v.spec, "size", 1) == 0 else v for v in rest)
    since = {"half_pixel_symmetric": 19, "tf_half_pixel_for_nn": np.inf}.get(node["coordinates"], 0)
    require(node.opset >= since, f"Resize has no {node['coordinates']}")
    if node["axes"] == ():
        return x
    rounding = node["nearest_mode"]
    rounding = _legacy_rounding(node, scales) if rounding == "legacy" else rounding
    if node["coordinates"] != "tf_crop_and_resize":
        roi = None
    elif roi is None:
        count = x.rank if node["axes"] is None else len(node["axes"])
        roi = node.constant([0] * count + [1] * count, FLOAT32)
    roi, scales = (node.cast(each, FLOAT32) for each in (roi, scales))
    if node["mode"] == "nearest" or not has_dtype(x, INTEGERS):
        return node.mapped(x, roi, scales, sizes, nearest_mode=rounding)
    require(x.dtype.itemsize <= 2, "runtimes truncate interpolated integers")
    y = node.mapped(node.cast(x, FLOAT32), roi, scales, sizes, nearest_mode=rounding)
    limits = np.iinfo(x.dtype)
    return node.emit("clip", node.onnx("Round", y), int(limits.min), int(limits.max))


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


@exports("_resize_transposed")
def export_resize_gradient(node: OpNode) -> Any:
    """Along each axis a resize is a matrix, which resizing the identity gives."""
    x, sizes, scales, roi, g = node.inputs
    require(node["aspect_ratio"] == "stretch", "its axes share a scale")
    axes = range(x.rank) if node["axes"] is None else normal_axes(node["axes"], x.rank)
    options = {**node.attributes, "axes": None, "extrapolation_value": 0.0}
    given = [None if v is None or v.sizes == (0,) else v for v in (sizes, scales, roi)]
    g = node.cast(g, compute_dtype(g.dtype))
    for position, axis in enumerate(axes):
        if _is_left_alone(node, axis, position, given[1]):
            continue
        length = node.shape(x, axis, axis + 1)
        zeros = node.emit("fill", node.joined(length, length), node.number_like(0, g))
        eye = node.emit("eye_like", zeros)
        target = _for_last_axis(node, given, length, position, len(axes))
        matrix = node.emit("resize", node.emit("expand_dims", eye, [0, 1]), *target, **options)
        lines = node.emit("matmul", g.swapaxes(axis, -1), matrix.squeeze([0, 1]), transpose_y=True)
        g = lines.swapaxes(axis, -1)
    return g


def _is_left_alone(node: OpNode, axis: int, position: int, scales: Value | None) -> bool:
    if node["coordinates"] in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        return False
    if scales is not None:
        return scales.is_constant and scales.contents[position] == 1
    before, after = node.inputs[0].shape[axis], node.inputs[-1].shape[axis]
    return before is not None and before == after


def _for_last_axis(
    node: OpNode, given: Sequence[Any], length: Value, at: int, count: int
) -> list[Any]:
    """The sizes, scales and roi that resize the last of four axes as these do the one `at`."""
    sizes, scales, roi = given

    def part(vector: Value, position: int, *before: float) -> Any:
        own = node.emit("gather", vector, [position])
        return node.emit("concat", np.array(before, vector.dtype), own)

    return [
        sizes and node.joined([1, 1], length, node.cast(node.emit("gather", sizes, [at]), INT64)),
        scales and part(scales, at, 1, 1, 1),
        roi and node.emit("concat", part(roi, at, 0, 0, 0), part(roi, count + at, 1, 1, 1)),
    ]
