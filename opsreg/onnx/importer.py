"""Turns ONNX nodes into the nodes of a graph."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opsreg.core.errors import OpError, Undecided
from opsreg.graph.constructs.bodies import Body
from opsreg.graph.constructs.deferred import Deferred
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import at_node
from opsreg.onnx.converters import OnnxNode, converter_for
from opsreg.onnx.custom import convert_custom, custom_op, unwrapped
from opsreg.onnx.package import onnx
from opsreg.onnx.schemas import (
    attribute_value,
    default_attributes,
    domain_of,
    opsets_of,
    schema_for,
)
from opsreg.onnx.structure import captured_names, copy_of, in_order, label, with_arguments
from opsreg.onnx.tensors import TensorReader, spec_of_type

Scope: TypeAlias = dict[str, Value | None]
"""The values that ONNX's names stand for. A function's input may be absent."""
FunctionKey: TypeAlias = tuple[str, str, str]


def function_key(node: onnx.NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


@attrs.frozen
class Importer:
    draft: Draft
    opsets: Mapping[str, int]
    tensors: TensorReader = attrs.field(factory=TensorReader)
    functions: Mapping[FunctionKey, onnx.FunctionProto] = attrs.field(factory=dict)

    def initializers(self, graph: onnx.GraphProto) -> dict[str, Any]:
        arrays = {tensor.name: self.tensors.dense(tensor) for tensor in graph.initializer}
        arrays.update({t.values.name: self.tensors.sparse(t) for t in graph.sparse_initializer})
        return arrays

    def nodes(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, *, keep_names: bool = False
    ) -> None:
        """Add nodes, and their outputs to `scope`. Only the main graph's names are kept."""
        outer = self.draft.origin
        for node in in_order(nodes, scope):
            self.draft.origin = outer or label(node)
            mark = self.draft.mark()
            try:
                values = self._node(node, scope)
                if keep_names:
                    self.draft.name(values, node.output, mark)
                    values = [self.draft.value(name) for name in node.output]
            except OpError as error:
                raise at_node(self.draft.origin, error) from None
            scope.update(zip(node.output, values, strict=False))
        self.draft.origin = outer

    def _node(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Value | None]:
        inputs = [scope[name] if name else None for name in node.input]
        if (function := self.functions.get(function_key(node))) is not None:
            defaults = {each.name: each for each in function.attribute_proto}
            for name in {each.name for each in node.attribute} - {*function.attribute, *defaults}:
                raise OpError(f"{node.op_type}: unknown attribute {name!r}")
            return self._call(function, node, inputs, defaults)
        node, opsets = unwrapped(node, self.opsets)
        importer = self if opsets is self.opsets else attrs.evolve(self, opsets=opsets)
        mark = self.draft.mark()
        try:
            return importer.convert(node, inputs, scope)
        except Undecided:
            self.draft.roll_back(mark)
        wanted = sum(map(bool, node.output))
        values = iter(self.draft.construct(OnnxOperator(copy_of(node), opsets), inputs, wanted))
        return [next(values) if name else None for name in node.output]

    def convert(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None], scope: Scope
    ) -> Sequence[Value | None]:
        domain = domain_of(node.domain)
        opset = self.opsets.get(domain, 0)
        schema = schema_for(domain, node.op_type, opset)
        converter = converter_for(domain, node.op_type, opset)
        arranged, defaults = inputs, {}
        if schema is not None:
            schema.check_attributes(node)
            arranged, defaults = schema.arranged(node, inputs), schema.default_values
        elif custom_op(domain, node.op_type, opset, self.draft.registry):
            converter = convert_custom
        if converter is None:
            if schema is None or not schema.has_body:
                raise OpError(f"unsupported operator {node.op_type} in opset {opset}")
            body = schema.body(node, inputs, opset)
            return self._call(body, node, inputs, default_attributes(schema.source))
        attributes = {**defaults, **{a.name: self._attribute(a, scope) for a in node.attribute}}
        wanted = tuple(map(bool, node.output))
        own = " ".join([self.draft.origin, *map(str, node.output)])
        given = OnnxNode(node.op_type, opset, tuple(arranged), attributes, wanted, self.draft, own)
        returned = converter(given)
        return _outputs(node, [returned] if isinstance(returned, Value) else returned)

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        if attribute.type == onnx.AttributeProto.GRAPH:
            return self._subgraph(attribute.g, scope)
        return attribute_value(attribute, self.tensors)

    def _subgraph(self, graph: onnx.GraphProto, outer: Scope) -> tuple[Body, list[Value]]:
        """A graph attribute, and the values that it captures.

        Nothing is assumed about its inputs: a branch may be invalid for the shapes that skip it.
        """
        draft = Draft(self.draft.registry)
        importer = attrs.evolve(self, draft=draft)
        scope: Scope = {each.name: draft.input(draft.fresh("input"), None) for each in graph.input}
        for name, array in self.initializers(graph).items():
            scope.setdefault(name, draft.constant(array))
        captured = []
        for name in captured_names(graph):
            scope[name] = value = outer[name]
            if value is not None:
                scope[name] = draft.input(draft.fresh("captured"), None)
                captured.append(value)
        importer.nodes(graph.node, scope)
        outputs = []
        for each in graph.output:
            if (value := scope.get(each.name)) is None:
                raise OpError(f"nothing defines the output {each.name!r}")
            outputs.append(value.name)
        declared = tuple(spec_of_type(each.type) for each in graph.output)
        inputs = tuple(spec_of_type(each.type) for each in graph.input)
        return Body(draft.graph(outputs), len(captured), declared, inputs), captured

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        defaults: Mapping[str, onnx.AttributeProto],
    ) -> Sequence[Value | None]:
        if any(inputs[len(function.input) :]):
            count = len(function.input)
            raise OpError(f"{node.op_type}: expected at most {count} inputs, got {len(inputs)}")
        scope: Scope = dict.fromkeys(function.input)
        scope.update(zip(function.input, inputs, strict=False))
        arguments = {**defaults, **{each.name: each for each in node.attribute}}
        importer = attrs.evolve(self, opsets={**self.opsets, **opsets_of(function.opset_import)})
        importer.nodes([with_arguments(each, arguments) for each in function.node], scope)
        return _outputs(node, [scope.get(name) for name in function.output])


def _outputs(node: onnx.NodeProto, values: Sequence[Value | None]) -> Sequence[Value | None]:
    for position, name in enumerate(node.output):
        if name and (position >= len(values) or values[position] is None):
            raise OpError(f"{node.op_type} gives no output {position} ({name!r}) here")
    return values


@attrs.frozen(eq=False)
class OnnxOperator(Deferred):
    """An ONNX node whose converter asked for more than was known when the model was loaded."""

    proto: onnx.NodeProto
    opsets: Mapping[str, int]

    @property
    def name(self) -> str:
        return self.proto.op_type

    def build(self, draft: Draft, inputs: Sequence[Value | None]) -> Sequence[Value]:
        values = Importer(draft, self.opsets).convert(self.proto, inputs, {})
        named = zip(values, self.proto.output, strict=False)
        return [value for value, name in named if value is not None and name]
