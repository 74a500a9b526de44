"""Turns a graph into one whose nodes are all standard ONNX."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opsreg.core.draws import PLACE, without_place
from opsreg.core.dtypes import FLOAT32, FLOAT64, INT64
from opsreg.core.errors import OpError, Undecided
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.spec import TensorSpec
from opsreg.graph.constructs.bodies import Body, any_shape
from opsreg.graph.constructs.control import BatchedScan, If, Iteration
from opsreg.graph.constructs.sequences import Operation
from opsreg.graph.definitions.sizes import NEEDS_A_SIZE
from opsreg.graph.definitions.tracing import paths
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import ABSENT, Construct, Graph, Identity, Key, Node, Spec, at_node
from opsreg.graph.labels import filled_in
from opsreg.onnx.converters import PAIR_OF_OP, converter_for, import_operators
from opsreg.onnx.expressions import printed_formula
from opsreg.onnx.forms import FORMS, Form, OpNode, has_dtype, known_dtype, require
from opsreg.onnx.importer import OnnxOperator
from opsreg.onnx.schemas import domain_of, schema_for
from opsreg.onnx.standard import NoFormError, Standard, add_standard, is_rounded, standard_schema
from opsreg.onnx.structure import copy_of, subgraphs

_HALVES = ("float16", "bfloat16")


def has_forms(op: OpDef) -> bool:
    """A user's op has none, even under the name of a built-in one."""
    import_operators()
    is_builtin = op.name in BUILTINS and lookup(BUILTINS, op.name) is op
    return is_builtin and (op.name in FORMS or op.name in PAIR_OF_OP)


def lowered(graph: Graph, opset: int, *, folds_empty: bool = True) -> Graph:
    """Raises a `NoFormError` that names every op which has no standard form.

    With `folds_empty` an empty result is a constant even where ONNX has an operator for it, since
    runtimes refuse empty arrays in many.
    """
    draft = _Lowering(graph, opset, {}, folds_empty)
    result = draft.result([graph.specs[name] for name in graph.inputs])
    if draft.refused:
        listed = "; ".join(f"{op} ({reason})" for op, reason in draft.refused.items())
        raise NoFormError(f"no standard form in opset {opset}: {listed}", constraint="export")
    outputs = {name: filled_in(result.specs[name], graph.specs[name]) for name in graph.outputs}
    return attrs.evolve(result, specs={**result.specs, **outputs})


def _without_aliases(graph: Graph) -> Graph:
    """Each node reads a value under its first name, so only outputs still need an Identity."""
    sources: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(node.rewired(sources))
        if isinstance(node.op, Identity):
            sources[node.outputs[0]] = nodes[-1].inputs[0]
    return attrs.evolve(graph, nodes=tuple(nodes))


class _Lowering(Draft):
    """A draft in which each op gives way to its standard form as it is added."""

    def __init__(
        self, graph: Graph, opset: int, refused: dict[str, str], folds_empty: bool
    ) -> None:
        super().__init__(graph.registry, graph.specs)
        self.source = graph
        self.opset = opset
        self.refused = refused
        self.folds_empty = folds_empty

    def result(self, specs: Sequence[Spec]) -> Graph:
        """The standard graph, for inputs of these specs."""
        inputs, outputs = self.source.inputs, self.source.outputs
        needed = self.source.between(inputs, outputs)
        for name, spec in zip(inputs, specs, strict=True):
            self.input(name, spec)
        for name, array in needed.constants.items():
            self.constant(array, name)
        for node in needed.nodes:
            self._add_or_note(node)
        graph = _without_aliases(self.graph(outputs)).between(inputs, outputs)
        return attrs.evolve(graph, defaults=self.source.defaults)

    def _add_or_note(self, node: Node) -> None:
        """A node that has no form is kept, so that those after it are tried too."""
        self.origin = node.name
        mark = self.mark()
        try:
            self.add(node)
        except NoFormError as error:
            self.roll_back(mark)
            self.refused.setdefault(node.op.name, f"node {node.name!r}: {error}")
            self.specs.update(zip(node.outputs, self._output_specs(node), strict=True))
        except OpError as error:
            raise at_node(node.name, error) from None

    def extend(self, nodes: Sequence[Node]) -> None:
        """Inlined nodes take the name of the node that they come from."""
        for node in nodes:
            self.add(attrs.evolve(node, name=self.origin))

    def add(self, node: Node) -> None:
        op = node.op
        if isinstance(op, OpDef) and op.unkeyed is not None and not op.runs_as_definition:
            self._add_draw(node, op.unkeyed)
        elif isinstance(op, OpDef):
            self._add_op(node, op)
        elif isinstance(op, Key):
            self.constant(np.array(0, INT64), node.outputs[0])  # no ONNX operator reads it
        elif isinstance(op, OnnxOperator):
            self._add_deferred(node, op)
        elif isinstance(op, Standard | Identity):
            super().add(node)
        else:
            require(isinstance(op, If | Iteration | Operation), "ONNX has no such operator")
            require(not isinstance(op, BatchedScan), "only opset 8 has a batched Scan")
            standard_schema(op.domain, op.name, self.opset)
            self.specs.update(zip(node.outputs, self._output_specs(node), strict=True))
            self.nodes.append(attrs.evolve(node, op=self._with_lowered_bodies(node, op)))

    def _output_specs(self, node: Node) -> list[Spec]:
        if isinstance(node.op, OpDef):
            specs = self._infer(node.op, node.inputs, node.attributes)
        else:
            specs = node.op.infer([self.specs.get(name) for name in node.inputs])
        return [*specs, *[None] * len(node.outputs)][: len(node.outputs)]

    def _add_draw(self, node: Node, op: OpDef) -> None:
        """ONNX has no keys, so all the nodes that would repeat a draw read one operator."""
        key, *inputs = node.inputs
        drawn = node.outputs
        if op.random and not op.upstream:
            place = "".join(f".{number}" for number in node.attributes[PLACE.name])
            drawn = tuple(f"{key}{place}:{position}" for position in range(len(drawn)))
        if drawn[0] not in self.specs:
            self.add(Node(op, tuple(inputs), drawn, without_place(node.attributes), node.name))
        for source, name in zip(drawn, node.outputs, strict=True):
            if source != name:
                self.add(Node(Identity(), (source,), (name,), {}, node.name))

    def _add_op(self, node: Node, op: OpDef) -> None:
        inputs = tuple(map(self.value, node.inputs))
        specs = tuple(self._output_specs(node))
        call = OpNode(op, inputs, node.attributes, specs, self.opset, self)
        mark = self.mark()
        reasons = []
        for form in _ways(call, self.folds_empty):
            try:
                results = as_tuple(form(call))[: len(specs)]
                values = [_in_dtype_of(call, *pair) for pair in zip(results, specs, strict=True)]
            except (NoFormError, Undecided) as error:
                self.roll_back(mark)
                reasons.append(str(error))
                continue
            self.name(values, node.outputs, mark)
            self.specs.update({n: s for n, s in zip(node.outputs, specs, strict=True) if s})
            return
        raise NoFormError(reasons[-1] if reasons else f"ONNX has no operator for {op.name}")

    def _add_deferred(self, node: Node, operator: OnnxOperator) -> None:
        """If it still cannot be converted, it is written as it came, where that means the same."""
        inputs = [self.value(name) for name in node.inputs]
        mark = self.mark()
        try:
            values = operator.expand(self, inputs)
        except NoFormError:
            self.roll_back(mark)
            values = None
        if values is None:
            proto = copy_of(operator.proto)
            proto.domain = domain_of(proto.domain)
            schema = standard_schema(proto.domain, proto.op_type, self.opset)
            own = operator.opsets[proto.domain]
            require(
                _means_the_same(proto, own, schema.since_version) and not subgraphs(proto),
                f"its meaning in opset {own} can be kept only if its inputs' shapes are known",
            )
            values = add_standard(self, schema, proto, inputs)
        self.name(values, node.outputs, mark)

    def _with_lowered_bodies(self, node: Node, construct: Construct) -> Construct:
        specs = [self.specs.get(name) for name in node.inputs]
        if isinstance(construct, If):
            return If(*(self._body(*branch) for branch in construct.branches(specs)))
        if isinstance(construct, Iteration):
            body = self._body(construct.body, construct.lasting_specs(specs))
            return attrs.evolve(construct, body=body)
        return construct

    def _body(self, body: Body, specs: Sequence[Spec]) -> Body:
        draft = partial(_Lowering, body.graph, self.opset, self.refused, folds_empty=True)
        try:
            return attrs.evolve(body, graph=draft().result(specs))
        except OpError:  # a branch may be invalid for the shapes that skip it
            return attrs.evolve(body, graph=draft().result(list(map(any_shape, specs))))


def _ways(node: OpNode, folds_empty: bool) -> Iterator[Form]:
    is_empty = all(map(_is_empty, node.outputs))
    if is_empty and folds_empty:
        yield _empty_constants
    if has_forms(node.op):
        yield FORMS.get(node.op.name, _paired_operator)
    if node.op.formula is not None:
        yield printed_formula
    if node.op.definition is not None:
        yield _expanded_definition
    if has_forms(node.op) and any(has_dtype(x, _HALVES) for x in node.inputs):
        yield _in_float32
    if is_empty:
        yield _empty_constants


def _paired_operator(node: OpNode) -> Any:
    if node.op.formula and known_dtype(node.inputs[0]) == FLOAT64:
        floats = [x for x in node.attributes.values() if isinstance(x, float)]
        require(not is_rounded(floats), "ONNX would round an attribute")
    return node.mapped()


def _expanded_definition(node: OpNode) -> Any:
    """The graph computes the sizes that only a run will know."""
    specs: list[Spec] = []
    for part, x in zip(node.op.input_slots(len(node.inputs)), node.inputs, strict=True):
        require(x is None or x.spec is not None, f"the dtype of {part.name} is not known")
        spec: Any = None if x is None else x.spec
        # A gradient rule passes a computed host input on. Any other tracing asks for its contents.
        is_known = x is not None and part.host and x.is_constant
        specs.append(attrs.evolve(spec, value=x.contents) if is_known else spec)
    # A branch that only raises is a check, which ONNX has no way to make.
    (_, graph), *others = paths(node.op, specs, node.attributes)
    require(not others, NEEDS_A_SIZE)
    return node.draft.inline(graph, [node.inputs[int(name)] for name in graph.inputs])


def _is_empty(spec: Spec) -> bool:
    shape = spec.shape if isinstance(spec, TensorSpec) else ()
    return all(isinstance(size, int) for size in shape) and 0 in shape


def _empty_constants(node: OpNode) -> Any:
    specs: Sequence[Any] = node.outputs
    return [node.constant(np.empty(spec.shape, spec.dtype)) for spec in specs]


def _in_float32(node: OpNode) -> Any:
    """Many operators lack bfloat16."""
    inputs = [node.cast(x, FLOAT32) if has_dtype(x, _HALVES) else x for x in node.inputs]
    names = tuple(ABSENT if x is None else x.name for x in inputs)
    return node.draft.append(node.op, names, len(node.outputs), node.attributes)


def _in_dtype_of(node: OpNode, y: Value, spec: Spec) -> Any:
    if isinstance(spec, TensorSpec) and known_dtype(y) is not None:
        return node.cast(y, spec.dtype)
    return y


def _means_the_same(node: Any, opset: int, other: int) -> bool:
    """Whether two versions of an operator differ only in what this node does not use."""
    key = node.domain, node.op_type
    first, second = schema_for(*key, opset), schema_for(*key, other)
    if first is None or second is None:
        return False
    if first.since_version == second.since_version:
        return True
    given = {each.name for each in node.attribute}
    shared = (first.attribute_types.keys() & second.attribute_types.keys()) - given
    return (
        converter_for(*key, opset) is converter_for(*key, other)
        and node.op_type not in _REDEFINED
        and given <= second.attribute_types.keys()
        and all(first.default_values.get(n) == second.default_values.get(n) for n in shared)
        and [x.name for x in first.inputs[: len(node.input)]]
        == [x.name for x in second.inputs[: len(node.input)]]
        and min(opset, other) >= 7  # before it, broadcasting had other rules
    )


_REDEFINED = ("Attention", "BatchNormalization", "DFT", "Dropout", "GroupNormalization", "OneHot")
"""Operators whose meaning changed between versions with the same inputs and attributes."""
