"""TopK and Unique."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts, maps

maps("Unique", "unique_all", axis="axis", sorted="sorted")


@converts("TopK")
def top_k(node: OnnxNode) -> Any:
    """`sorted=0` allows any order, so the sorted one will do."""
    k = node.inputs[1] if node.opset >= 10 else node["k"]
    return node.emit("top_k", node.inputs[0], k, axis=node["axis"], largest=node["largest"])
