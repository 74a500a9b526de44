"""ONNX's training operators, each of which updates any number of tensors."""

from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, Value, converts

_ARRAYS = {"Adagrad": 3, "Adam": 4, "Momentum": 3}
"""How many inputs there are for each tensor: itself, its gradient and its state."""


@converts(*_ARRAYS, domain="ai.onnx.preview.training")
def optimizer(node: OnnxNode) -> list[Value]:
    rate, step, *arrays = node.inputs
    each = _ARRAYS[node.op_type]
    count, left_over = divmod(len(arrays), each)
    if left_over or node.output_count != count * (each - 1):
        expected = f"2 inputs, and then {each} inputs and {each - 1} outputs for each tensor"
        raise Mismatch("inputs", expected, f"{len(node.inputs)} and {node.output_count} outputs")
    updates = [
        node.emit(node.op_type.lower(), rate, step, *arrays[index::count], **node.attributes)
        for index in range(count)
    ]
    return [value for kind in zip(*updates, strict=True) for value in kind]
