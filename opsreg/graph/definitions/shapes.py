"""The shape rule of a definition, and what its outputs are before any call."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsreg.core.dtypes import FLOAT32, DType
from opsreg.core.errors import OpError, Undecided
from opsreg.core.opdef import Input, OpDef, Sample
from opsreg.core.spec import Dim, TensorSpec
from opsreg.dispatch.binding import arrange_inputs, bind_attributes
from opsreg.graph.definitions.one_call import one_call
from opsreg.graph.definitions.sizes import Path
from opsreg.graph.definitions.tracing import node_draws, paths, traced
from opsreg.graph.ir import Spec, UnrankedSpec


def output_specs(op: OpDef, arguments: Mapping[str, Any]) -> Sequence[TensorSpec]:
    specs = [
        spec
        for part in op.inputs
        for spec in (arguments[part.name] if part.variadic else [arguments[part.name]])
    ]
    attributes = {each.name: arguments[each.name] for each in op.attributes}
    with contextlib.suppress(OpError):  # a trace gives it in the usual words
        if one := one_call(op, specs, attributes):
            return one.call.outputs
    found = paths(op, specs, attributes)
    outputs = [[graph.specs[name] for name in graph.outputs] for _, graph in found]
    if not all(isinstance(spec, TensorSpec) for each in outputs for spec in each):
        raise Undecided("the rank of an output of its definition depends on data")
    return _joined([path for path, _ in found], outputs)


def _joined(ways: Sequence[Path], outputs: Sequence[Sequence[Any]]) -> list[TensorSpec]:
    """What holds on every path, in the caller's names."""
    if len({tuple((y.rank, y.dtype) for y in each) for each in outputs}) > 1:
        raise Undecided("its outputs' ranks or dtypes depend on a size that is not fixed")

    def common(dims: Sequence[Dim]) -> Dim:
        pairs = list(zip(ways, dims, strict=True))
        candidates = [dim for path, dim in pairs if isinstance(dim, int) or dim not in path.made_up]
        for dim in sorted(candidates, key=lambda dim: isinstance(dim, int)):
            if all(dim == own or path.are_equal(dim, own) for path, own in pairs):
                return dim
        return None

    return [
        TensorSpec(map(common, zip(*(y.shape for y in each), strict=True)), each[0].dtype)
        for each in zip(*outputs, strict=True)
    ]


class Probe(NamedTuple):
    dtypes: Sequence[DType | None] = ()
    """For each output. There are none if no trial call worked."""
    is_random: bool = False
    has_surrogate: bool = False


def probe(op: OpDef) -> Probe:
    """Trace the first trial call that works. A faulty function is reported when it is called."""
    for specs, given in _trial_calls(op):
        with contextlib.suppress(OpError):
            graph = traced(op, specs, bind_attributes(op, given))
            ops = (node.op for each in graph.nested() for node in each.nodes)
            return Probe(
                [getattr(graph.specs[name], "dtype", None) for name in graph.outputs],
                any(node.op.random or node_draws(node, graph) for node in graph.nodes),
                any(isinstance(each, OpDef) and each.surrogate_gradient for each in ops),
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
