"""Concat, Split, Slice and Pad. CenterCropPad runs through its function body."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, converts, maps

maps("Concat", "concat", since=4, axis="axis")
maps("Pad", "pad", since=11, mode="mode")


@converts("Pad", since=2, until=10)
def pad_by_attributes(node: OnnxNode) -> Any:
    (x,) = node.inputs
    value = node.constant(node["value"], x.dtype)
    return node.emit("pad", x, node["pads"], value, mode=node["mode"])


@converts("Split", since=2)
def split(node: OnnxNode) -> Any:
    sizes = node["split"] or node.input(1)
    if node["num_outputs"] not in (None, node.output_count):
        raise Mismatch("num_outputs", f"{node.output_count}, as the node has", node["num_outputs"])
    if node["num_outputs"] is not None and sizes is not None:
        raise Mismatch("num_outputs", "none, since split is given", node["num_outputs"])
    options = {"parts": node.output_count, "axis": node["axis"], "uneven": node.opset >= 18}
    return node.emit("split", node.inputs[0], sizes, **options)


@converts("Slice")
def strided_slice(node: OnnxNode) -> Any:
    if node.opset < 10:
        (x,), starts, ends = node.inputs, node["starts"], node["ends"]
        return node.emit("strided_slice", x, starts, ends, None, node["axes"])
    x, starts, ends, axes, steps = node.inputs
    return node.emit("strided_slice", x, starts, ends, steps, axes)
