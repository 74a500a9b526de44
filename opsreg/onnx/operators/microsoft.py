"""The one operator outside the standard that ONNX Runtime's dynamic quantization writes."""

from typing import Any

import attrs

from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, Value, converts
from opsreg.onnx.operators.nn import recurrent_layer


@converts("DynamicQuantizeLSTM", domain="com.microsoft", until=1)
def dynamic_quantize_lstm(node: OnnxNode) -> Any:
    """An LSTM on the dequantized weights. Unlike in ONNX Runtime, activations stay floats."""
    if len(node.inputs) != 12 or not all(node.inputs[:3] + node.inputs[8:]):
        raise Mismatch("inputs", "12, of which only 3 to 7 may be absent", len(node.inputs))
    x, weights, recurrence, *state, w_scale, w_zero, r_scale, r_zero = node.inputs

    def dequantized(quantized: Value, scale: Value, zero: Value) -> Any:
        """Scales are by direction, or by direction and column. The matrices are transposed."""
        values, offset = (node.emit("cast", each, dtype=scale.dtype) for each in (quantized, zero))
        layout = (scale.size(0), 1, -1)
        matrix = (values - node.emit("reshape", offset, layout)) * node.emit(
            "reshape", scale, layout
        )
        return node.emit("transpose", matrix, perm=(0, 2, 1))

    matrices = dequantized(weights, w_scale, w_zero), dequantized(recurrence, r_scale, r_zero)
    attributes = {"direction": "forward", **node.attributes}
    lstm = attrs.evolve(node, op_type="LSTM", inputs=(x, *matrices, *state), attributes=attributes)
    return recurrent_layer(lstm)
