"""ONNX's pooling. The ops have ONNX's attributes, which old opsets only lack."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts, maps

_WINDOW: dict[str, Any] = {
    name: name for name in ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")
}

maps("AveragePool", "average_pool", count_include_pad="count_include_pad", **_WINDOW)
maps("LpPool", "lp_pool", p="p", **_WINDOW)
maps("GlobalAveragePool", "global_average_pool")
maps("GlobalMaxPool", "global_max_pool")
maps("GlobalLpPool", "global_lp_pool", p="p")
maps("MaxUnpool", "max_unpool", kernel_shape="kernel_shape", strides="strides", pads="pads")


@converts("MaxPool")
def max_pool(node: OnnxNode) -> list[Any]:
    window = {name: node[name] for name in _WINDOW}
    outputs = [node.emit("max_pool", *node.inputs, **window)]
    if node.wants(1):
        order = node["storage_order"]
        outputs.append(node.emit("max_pool_indices", *node.inputs, column_major=order, **window))
    return outputs
