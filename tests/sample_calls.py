"""Calls of any op, made from the samples in its declaration."""

import numpy as np

import opsreg
from opsreg.core.dtypes import FLOATS, as_dtype
from opsreg.core.opdef import as_tuple
from tests.helpers import normal


def _array(part, given, dtype, seed):
    if given is None or part.host:
        return given
    wanted = dtype if dtype in part.dtypes else part.dtypes.names[0]
    if isinstance(given, np.ndarray):
        return given.astype(as_dtype(wanted)) if given.dtype in FLOATS else given
    values = normal(given, "float64", seed)
    if wanted not in FLOATS:
        values = np.asarray(values > 0 if wanted == "bool" else np.abs(values) * 2)
    return values.astype(as_dtype(wanted))


def forward_calls(op, dtype):
    """The inputs and attributes of each valid sample, with floats in `dtype`."""
    samples = [sample for sample in op.samples if not sample.violates]
    for sample in samples or [opsreg.Sample(*[(3, 5)] * len(op.inputs))]:
        slots = op.input_slots(max(len(sample.inputs), len(op.inputs)))
        given = [*sample.inputs, *[None] * (len(slots) - len(sample.inputs))]
        pairs = enumerate(zip(slots, given, strict=True))
        yield [_array(*pair, dtype, seed) for seed, pair in pairs], sample.attributes


def upstream(forward, arrays, attributes, dtype):
    """The upstream gradients that the gradient op takes after these inputs."""
    outputs = as_tuple(opsreg.execute(forward, *arrays, **attributes))
    positions = range(len(outputs)) if forward.outputs[0].variadic else forward.differentiable
    return [normal(outputs[i].shape, dtype, 99) if i < len(outputs) else None for i in positions]


def calls(op, dtype):
    forward = opsreg.get_op(op.gradient_of or op.name)
    for arrays, attributes in forward_calls(forward, dtype):
        gradients = upstream(forward, arrays, attributes, dtype) if op.gradient_of else []
        yield arrays + gradients, attributes
