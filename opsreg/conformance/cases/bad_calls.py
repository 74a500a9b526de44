"""Calls with one thing wrong, made from a valid call and the op's declaration."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opsreg.conformance.cases.case import Case, forward_of
from opsreg.conformance.cases.recipes import attribute_values
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch
from opsreg.core.spec import TensorSpec
from opsreg.declaring.shapes import patterns_for


def bad_calls(case: Case) -> Iterator[tuple[str, Case]]:
    """The name of the argument that was spoilt, and the call."""
    for index, (part, array) in enumerate(zip(case.slots, case.inputs, strict=True)):
        for other in _reshaped(array) if array is not None and forward_of(case.op).shapes else ():
            if _breaks_a_pattern(spoilt := case.with_inputs({index: other})):
                yield part.name, spoilt
    for attribute in case.op.attributes:
        for value in _outside(attribute, case.attributes.get(attribute.name)):
            yield attribute.name, case.with_attribute(attribute.name, value)


def mutants(case: Case) -> Iterator[Case]:
    """The call with one thing changed, which a constraint may or may not refuse."""
    for index, array in reversed(list(enumerate(case.inputs))):
        others = [] if array is None else list(_reshaped(array))
        if others and array.dtype.kind in "if":
            others += [np.full_like(array, value) for value in (-1, 0, 99)]
            others += [array.astype(name) for name in ("float64", "float32", "int32", "int64")]
        yield from (case.with_inputs({index: other}) for other in others)
    rank = max((x.ndim for x in case.arrays), default=0)
    for attribute in case.op.attributes:
        for value in attribute_values(attribute, rank + 1):
            yield case.with_attribute(attribute.name, value)


def _reshaped(array: Array) -> Iterator[Array]:
    """With one axis longer, with other ranks, and empty."""
    shape = array.shape
    longer = [(*shape[:axis], shape[axis] + 1, *shape[axis + 1 :]) for axis in range(len(shape))]
    for other in dict.fromkeys((*longer, (2, *shape), shape[1:], (), (0, *shape[1:]))):
        yield np.resize(array, other)


def _breaks_a_pattern(case: Case) -> bool:
    specs = [None if x is None else TensorSpec(x.shape, x.dtype) for x in case.inputs]
    arguments = {**case.op.by_input_name(specs), **case.attributes}
    try:
        patterns_for(forward_of(case.op), arguments).match(arguments)
    except Mismatch:
        return True
    return False


def _outside(attribute: Attribute, valid: Any) -> list[Any]:
    """The nearest value beyond each end of its range. In a list it takes the last place."""
    if (bounds := attribute.range) is None:
        return []
    values: list[Any] = []
    for end, way in ((bounds.low, -1), (bounds.high, 1)):
        if attribute.kind.startswith("float"):
            values += [end, math.nextafter(end, way * math.inf)]
        elif math.isfinite(end):
            values += [int(end), int(end) + way]
    outside = [value for value in dict.fromkeys(values) if not bounds.admits(value)]
    return [(*valid[:-1], value) for value in outside] if isinstance(valid, tuple) else outside
