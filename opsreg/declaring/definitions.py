"""What `define` works out about a function that its author did not spell out."""

import dis
import inspect
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import attrs

from opsreg.core.dtypes import FLOATS, DTypes, as_dtypes
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef, Output, Rule, Sample, as_tuple, call_op
from opsreg.core.services import service
from opsreg.declaring.examples import fitting_samples
from opsreg.declaring.options import Function
from opsreg.declaring.parameters import kind_of


def with_whole_numbers(function: Function, signed: Function) -> Function:
    """An attribute of no stated kind may be a size, so a whole one is passed as an int."""
    parameters = inspect.signature(signed).parameters.values()
    unstated = {each.name for each in parameters if kind_of(each) is None}

    def call(*inputs: Any, **attributes: Any) -> Any:
        for name in unstated & attributes.keys():
            value = attributes[name]
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
                attributes[name] = math.trunc(value)  # int() would fix a symbol
        return function(*inputs, **attributes)

    call.__wrapped__ = signed  # type: ignore[attr-defined]  # where its source is to be found
    return call


def from_slopes(slopes: Function, wanted: Sequence[int]) -> Function:
    """The gradient rule of an elementwise op, for the inputs at `wanted`.

    `slopes` takes the op's arguments, and gives each input's slope, or None for 0.
    """

    def gradient(*inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        *xs, g = inputs
        given = as_tuple(slopes(*xs, **attributes))
        return tuple(
            None if given[i] is None else call_op("multiply_bp", (xs[i], given[i], g), {})[0]
            for i in wanted
        )

    return gradient


def with_probed_outputs(op: OpDef, function: Function, *, keep: bool) -> OpDef:
    """The op with the outputs that trial calls show. With `keep`, those declared stand."""
    tried = attrs.evolve(op, samples=(*op.samples, *_input_samples(op)))
    probe = service("probe")(tried if op.shapes else op)
    is_surrogate = op.surrogate_gradient or probe.has_surrogate
    op = attrs.evolve(op, random=op.random or probe.is_random, surrogate_gradient=is_surrogate)
    if keep:
        return op
    own = op.outputs[0].dtypes
    dtypes: Sequence[DTypes] = [
        own if dtype is None or dtype in own else FLOATS if dtype in FLOATS else as_dtypes(dtype)
        for dtype in probe.dtypes or [None] * _returned_count(function)
    ]
    names = ["y"] if len(dtypes) == 1 else [f"y{position}" for position in range(len(dtypes))]
    return attrs.evolve(op, outputs=tuple(map(Output, names, dtypes)))


def _input_samples(op: OpDef) -> list[Sample]:
    """Calls that fit the inputs' patterns. The outputs have no names to check theirs by yet."""
    if (rule := op.shapes) is None:
        return []
    names = {part.name for part in op.inputs}

    def of_inputs(**settings: Any) -> Any:
        given = rule(settings)
        if not isinstance(given, Mapping):
            return given
        return {name: given[name] for name in names if name in given}

    try:
        return fitting_samples(attrs.evolve(op, shapes=Rule(of_inputs, rule.needs)))
    except OpError:  # reported once the outputs are known
        return []


def _returned_count(function: Function) -> int:
    """For a function that no trial call suits: the length of the tuple in its `return`."""
    code = getattr(function, "__code__", None)
    counts = (
        before.argval
        for before, last in pairwise(dis.get_instructions(code) if code else ())
        if (before.opname, last.opname) == ("BUILD_TUPLE", "RETURN_VALUE")
    )
    return max(counts, default=1)
