"""The shape rule of a definition, and what its outputs are before any call."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.core.dtypes import FLOAT32, DType
from opsreg.core.errors import OpError, Undecided
from opsreg.core.opdef import Input, OpDef, Sample
from opsreg.core.spec import Dim, TensorSpec
from opsreg.dispatch.binding import arrange_inputs, bind_attributes
from opsreg.graph.definitions.tracing import traced
from opsreg.graph.ir import Spec, UnrankedSpec

_STAND_INS = ((2, 1), (48, 48), (960, 96))
"""Sizes to try for unknown dimensions, as the first and the step. Most divide by many numbers."""


def output_specs(op: OpDef, arguments: Mapping[str, Any]) -> Sequence[TensorSpec]:
    specs = [
        spec
        for part in op.inputs
        for spec in (arguments[part.name] if part.variadic else [arguments[part.name]])
    ]
    attributes = {each.name: arguments[each.name] for each in op.attributes}
    try:
        return _specs_of(op, specs, attributes)
    except Undecided:
        if all(isinstance(dim, int) for spec in specs if spec for dim in spec.shape):
            raise
    return _from_stand_ins(op, specs, attributes)


def _specs_of(op: OpDef, specs: Sequence[Spec], attributes: Mapping[str, Any]) -> list[TensorSpec]:
    graph = traced(op, specs, attributes)
    outputs = [spec for name in graph.outputs if isinstance(spec := graph.specs[name], TensorSpec)]
    if len(outputs) < len(graph.outputs):
        raise Undecided("the rank of an output of its definition depends on data")
    return outputs


def _from_stand_ins(
    op: OpDef, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any]
) -> list[TensorSpec]:
    """For a function that reads sizes: trace it on several, and see what each output's follow."""
    keyed = [[_key(spec, axis) for axis in range(spec.rank)] if spec else [] for spec in specs]
    unknown = list(dict.fromkeys(k for keys in keyed for k in keys if not isinstance(k, int)))
    trials, results = [], []
    for first, step in _STAND_INS:
        sizes = {key: first + step * number for number, key in enumerate(unknown)}
        filled = [
            spec and attrs.evolve(spec, shape=[sizes.get(key, key) for key in keys])
            for spec, keys in zip(specs, keyed, strict=True)
        ]
        with contextlib.suppress(OpError):
            results.append(_specs_of(op, filled, attributes))
            trials.append(sizes)
    if len(results) < 2 or len({tuple((y.rank, y.dtype) for y in each) for each in results}) > 1:
        raise Undecided("its definition needs the actual sizes")
    names = {tuple(sizes[key] for sizes in trials): key for key in unknown if isinstance(key, str)}

    def dim(found: tuple[Any, ...]) -> Dim:
        return found[0] if len(set(found)) == 1 else names.get(found)

    return [
        TensorSpec(map(dim, zip(*(y.shape for y in tried), strict=True)), tried[0].dtype)
        for tried in zip(*results, strict=True)
    ]


def _key(spec: TensorSpec, axis: int) -> Any:
    """A size or a name. Unnamed dimensions are taken to be equal where they would broadcast."""
    return (axis - spec.rank,) if spec.shape[axis] is None else spec.shape[axis]


class Probe(NamedTuple):
    dtypes: Sequence[DType | None] = ()
    """For each output. There are none if no trial call worked."""
    is_random: bool = False


def probe(op: OpDef) -> Probe:
    """Trace the first trial call that works. A faulty function is reported when it is called."""
    for specs, given in _trial_calls(op):
        with contextlib.suppress(OpError):
            graph = traced(op, specs, bind_attributes(op, given))
            return Probe(
                [getattr(graph.specs[name], "dtype", None) for name in graph.outputs],
                any(getattr(node.op, "random", False) for node in graph.nodes),
            )
    return Probe()


def _trial_calls(op: OpDef) -> Iterator[tuple[Sequence[Spec], Mapping[str, Any]]]:
    for sample in (each for each in op.samples if each.violates is None):
        with contextlib.suppress(OpError):
            yield _sample_specs(op, sample), sample.attributes
    required = {a.name: a.choices[0] if a.choices else 1 for a in op.attributes if a.required}
    for rank in (2, 1, 3, 4):
        yield [TensorSpec((2,) * rank, _usual_dtype(part)) for part in op.inputs], required
    yield [UnrankedSpec(_usual_dtype(part)) for part in op.inputs], required


def _usual_dtype(part: Input) -> DType:
    return FLOAT32 if FLOAT32 in part.dtypes else next(iter(part.dtypes))


def _sample_specs(op: OpDef, sample: Sample) -> list[Spec]:
    arranged = arrange_inputs(op, sample.inputs)
    specs: list[Spec] = []
    for part, given in zip(op.input_slots(len(arranged)), arranged, strict=True):
        if isinstance(given, np.ndarray):
            specs.append(TensorSpec(given.shape, given.dtype, value=given if part.host else None))
        else:
            specs.append(None if given is None else TensorSpec(given, _usual_dtype(part)))
    return specs
