"""The operators that only name a value."""

import numpy as np

from opsreg.core.errors import OpError
from opsreg.onnx.converters import OnnxNode, Value, converts

_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


@converts("Constant")
def constant(node: OnnxNode) -> Value:
    if len(node.attributes) != 1:
        raise OpError(f"Constant: expected one attribute, got {len(node.attributes)}")
    ((name, value),) = node.attributes.items()
    dtype = _DTYPES.get(name.removeprefix("value_").removesuffix("s"))
    return node.draft.constant(np.asarray(value, dtype))


@converts("Identity")
def identity(node: OnnxNode) -> Value:
    value: Value = node.inputs[0]
    return value
