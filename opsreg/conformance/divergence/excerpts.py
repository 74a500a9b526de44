"""A step, or one run of a branch or a loop's body in it, as an ONNX model of its own."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import onnx
from onnx import external_data_helper, helper, numpy_helper

from opsreg.conformance.divergence.parts import Cutter, Engine, Values, fitted, spec_of_value
from opsreg.conformance.divergence.steps import Step
from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU
from opsreg.graph.constructs.bodies import any_size
from opsreg.graph.constructs.control import Bodies, If, Iteration
from opsreg.graph.constructs.sequences import SequenceEmpty
from opsreg.graph.ir import Graph, Node, SequenceSpec, Spec, UnrankedSpec
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.executor import Executor
from opsreg.onnx.loading import load, model_opsets
from opsreg.onnx.saving import saved_model
from opsreg.onnx.structure import captured_names, label, names_read, subgraphs
from opsreg.onnx.tensors import spec_of_type, type_of_spec

MOST_RUNS = 100
"""Of a loop with more iterations, the first ones and the last are kept."""
_WEIGHTS_IR_VERSION = 4
_FUNCTIONS_IR_VERSION = 10


@attrs.frozen
class Source:
    """The model under test."""

    model: onnx.ModelProto
    graph: Graph
    path: Path | None
    """Its file, beside which its external data is."""

    def excerpt(
        self, step: Step, values: Values, results: Values | None = None
    ) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """A model and its feeds. Its outputs are typed like `results`, or else not at all."""
        if step.proto is None:
            return _of_part(step.plain, values)
        graph = self.graph
        given = {n: graph.constants.get(n, values.get(n)) for n in names_read(step.proto)}
        feeds = {n: x for n, x in given.items() if n not in graph.constants and _can_be_fed(x)}
        inputs = {name: spec_of_value(x, self._spec(name)) for name, x in feeds.items()}
        outputs = dict.fromkeys(step.plain.outputs)
        for name, result in (results or {}).items():
            spec = spec_of_value(result, graph.specs[name])
            outputs[name] = any_size(spec) or spec
        body = helper.make_graph([step.proto], step.op, _typed(inputs), _typed(outputs))
        return self._model(body, {n: x for n, x in given.items() if n not in feeds}), feeds

    def of_subgraph(
        self, body: onnx.GraphProto, own: Sequence[Any], outer: Values, max_tensor_bytes: int
    ) -> tuple["Source", Values]:
        """A subgraph as a main graph, and its feeds: its own inputs, and what it captures."""
        captured = {name: outer[name] for name in captured_names(body)}
        stored = {name: x for name, x in captured.items() if name in self.graph.constants}
        specs = {name: self._spec(name) for name in captured if name not in stored}
        specs.update({each.name: spec_of_type(each.type) for each in body.input})
        given = {**captured, **{each.name: x for each, x in zip(body.input, own, strict=True)}}
        feeds = {name: given[name] for name in specs}
        inputs = _typed({name: spec_of_value(x, specs[name]) for name, x in feeds.items()})
        outputs = _typed(dict.fromkeys(each.name for each in body.output))
        graph = helper.make_graph(body.node, body.name, inputs, outputs, body.initializer)
        graph.sparse_initializer.extend(body.sparse_initializer)
        model = self._model(graph, stored)
        loaded = load(model, registry=self.graph.registry, max_tensor_bytes=max_tensor_bytes)
        return Source(model, loaded, None), feeds

    def _spec(self, name: str) -> Spec:
        """Another runtime needs the dtype even of a sequence that is empty."""
        if (spec := self.graph.specs[name]) is None or spec == SequenceSpec():
            for node in self.graph.nodes:
                if isinstance(node.op, SequenceEmpty) and name in node.outputs:
                    return SequenceSpec(UnrankedSpec(node.op.dtype))
        return spec

    def _model(self, body: onnx.GraphProto, stored: Values) -> onnx.ModelProto:
        """It has the oldest IR version that will do, since runtimes refuse one that is too new."""
        body.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
        opsets = [helper.make_opsetid(*each) for each in model_opsets(self.model).items()]
        least = _FUNCTIONS_IR_VERSION if self.model.functions else _WEIGHTS_IR_VERSION
        version = max(least, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        model = helper.make_model(
            body, opset_imports=opsets, ir_version=version, functions=self.model.functions
        )
        if self.path is not None:
            external_data_helper.load_external_data_for_model(model, str(self.path.parent))
        return model


def _typed(specs: Mapping[str, Spec]) -> list[onnx.ValueInfoProto]:
    return [helper.make_value_info(name, type_of_spec(spec)) for name, spec in specs.items()]


def _can_be_fed(value: Any) -> bool:
    """Neither ONNX Runtime's feeds nor a .npz file can hold bfloat16 and the narrow types."""
    return not hasattr(value, "dtype") or value.dtype.type.__module__ == "numpy"


def _of_part(part: Graph, values: Values) -> tuple[onnx.ModelProto, dict[str, Any]]:
    feeds = {name: values[name] for name in part.inputs if _can_be_fed(values[name])}
    stored = {name: values[name] for name in part.inputs if name not in feeds}
    return saved_model(attrs.evolve(fitted(part, values), defaults=stored)), feeds


def subgraph_runs(
    source: Source, step: Step, values: Values, engine: Engine
) -> Iterator[tuple[str, int | None, Source, Values]]:
    """Each run's node and attribute, its iteration, its model, and the inputs that opsreg gives."""
    for node in step.plain.nodes:
        if not isinstance(node.op, If | Iteration):
            continue
        protos = (p for p in source.model.graph.node if set(p.output) & set(node.outputs))
        proto = next(filter(subgraphs, protos), None)
        if proto is None:  # it is inside a model-local function
            continue
        names = [name for name in dict.fromkeys(node.inputs) if name]
        part = Cutter(step.plain).part(names, step.plain.inputs)
        given = dict(zip(names, engine(part, values), strict=True))
        runtime = Runtime(CPU, source.graph.registry, engine.max_tensor_bytes, ())
        for attribute, iteration, own in _runs(node, list(map(given.get, node.inputs)), runtime):
            body: onnx.GraphProto = helper.get_node_attr_value(proto, attribute)
            inner = source.of_subgraph(body, own, given, engine.max_tensor_bytes)
            yield f"{label(proto)}/{attribute}", iteration, *inner


def _runs(node: Node, inputs: list[Any], runtime: Runtime) -> list[tuple[str, Any, Sequence[Any]]]:
    """The attribute that runs, the iteration, and the subgraph's own inputs."""
    op: Any = node.op
    if isinstance(op, If):
        return [("then_branch" if inputs[0].all() else "else_branch", None, ())]
    runs: list[tuple[str, Any, Sequence[Any]]] = []
    executor, own = Executor(op.body.graph, runtime), len(inputs) - op.body.captures

    def recording(feeds: Sequence[Any]) -> Sequence[Any]:
        runs[MOST_RUNS - 1 :] = [("body", runs[-1][1] + 1 if runs else 0, feeds[: op.body.arity])]
        return executor(feeds)

    with contextlib.suppress(OpError):  # the last run then holds the node that fails
        op.run(runtime, Bodies(recording), inputs[:own], inputs[own:])
    return runs
