"""ConstantOfShape, Range, EyeLike and OneHot."""

from typing import Any

import numpy as np

from opsreg.onnx.converters import OnnxNode, converts, maps

maps("Range", "range")
maps("EyeLike", "eye_like", k="k", dtype="dtype")


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Any:
    return node.emit("fill", *node.inputs, node.get("value", np.zeros((), np.float32)))


@converts("OneHot")
def one_hot(node: OnnxNode) -> Any:
    return node.emit("one_hot", *node.inputs, axis=node["axis"], from_end=node.opset >= 11)
