"""Resize, and Upsample before it."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts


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
