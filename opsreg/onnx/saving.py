"""A graph as a ModelProto, node for node, and `save`, which writes that to a file."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import opsreg
from opsreg.core.draws import KEY
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.files import atomic_write
from opsreg.core.opdef import OpDef
from opsreg.graph.constructs.bodies import Body, any_size
from opsreg.graph.constructs.control import BatchedScan, Scan
from opsreg.graph.ir import ABSENT, Construct, Graph, Key, Node, Spec
from opsreg.onnx import custom
from opsreg.onnx.importer import OnnxOperator
from opsreg.onnx.loading import LARGEST_FILE
from opsreg.onnx.schemas import domain_of
from opsreg.onnx.standard import OTHER_OPSETS, Standard, is_rounded
from opsreg.onnx.structure import all_nodes, copy_of
from opsreg.onnx.tensors import type_of_spec

Store: TypeAlias = Callable[[Array, str], TensorProto]
"""Makes the initializer for an array and its name."""

_IR_VERSION = 10
_FIRST_TYPES = {9: 17, 10: 21, 11: 23, 12: 24, 13: 25, 14: 27}
"""For each IR version that added element types, the number of the first."""
_OPSET = 21
"""For control flow, sequences and optionals, which keep ONNX's own operators."""
_LIST_TYPES = {"floats": AttributeProto.FLOATS, "strs": AttributeProto.STRINGS}


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a graph as an ONNX file, whole or not at all. `load` reads it back."""
    if not isinstance(graph, Graph):
        raise Mismatch("graph", "a Graph", type(graph).__name__)
    require_one_file(sum(x.nbytes for x in weights_of(graph)), path)
    with atomic_write(path) as file:
        file.write(saved_model(graph).SerializeToString())


def saved_model(graph: Graph) -> onnx.ModelProto:
    opsets = {"": _OPSET, custom.DOMAIN: custom.VERSION, custom.DEFERRED_DOMAIN: custom.VERSION}
    model = model_of(graph, opsets, _IR_VERSION)
    values = [*model.graph.input, *model.graph.output]
    lists = {custom.PINNED_KEY: sorted(graph.pinned), custom.UNRANKED_KEY: give_shapes(values)}
    # onnx.checker wants a type even where none is known.
    untyped = [value for value in values if value.type.WhichOneof("value") is None]
    for value in untyped:
        value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, ()))
    lists[custom.UNTYPED_KEY] = [value.name for value in untyped]
    helper.set_model_props(model, {key: json.dumps(names) for key, names in lists.items()})
    return model


def require_one_file(size: int, path: str | os.PathLike[str]) -> None:
    if size >= LARGEST_FILE:
        raise OpError(f"cannot write {os.fspath(path)}: an ONNX file holds less than 2 GiB")


def weights_of(graph: Graph) -> Iterator[Array]:
    for each in graph.nested():
        yield from (*each.constants.values(), *each.defaults.values())


def give_shapes(values: Sequence[onnx.ValueInfoProto]) -> list[str]:
    """onnx.checker wants a shape even where the rank is unknown. Gives the names that got one."""
    tensors = [value for value in values if value.type.HasField("tensor_type")]
    unranked = [value for value in tensors if not value.type.tensor_type.HasField("shape")]
    for value in unranked:
        value.type.tensor_type.shape.SetInParent()
    return [value.name for value in unranked]


def model_of(
    graph: Graph, opsets: Mapping[str, int], ir: int = 0, store: Store = numpy_helper.from_array
) -> onnx.ModelProto:
    """Its IR version is `ir`, or a later one if an opset or an element type needs it."""
    writer = _Writer(graph, store)
    inputs = [writer.info(name, graph.specs[name]) for name in graph.inputs]
    outputs = [writer.info(name, graph.specs[name]) for name in graph.outputs]
    proto = helper.make_graph([], "graph", inputs, outputs)
    writer.fill(proto, graph, {})
    others = {node.domain for node in all_nodes(proto.node)} - opsets.keys()
    versions = {**opsets, **{domain: OTHER_OPSETS[domain] for domain in others}}
    imports = [helper.make_opsetid(*each) for each in versions.items()]
    newest = max(map(_element_type, writer.specs), default=0)
    needed = (version for version, first in _FIRST_TYPES.items() if first <= newest)
    return helper.make_model(
        proto,
        opset_imports=imports,
        ir_version=max(ir, helper.find_min_ir_version_for(imports, ignore_unknown=True), *needed),
        producer_name="opsreg",
        producer_version=opsreg.__version__,
    )


class _Writer:
    def __init__(self, main: Graph, store: Store) -> None:
        self.specs: list[Spec] = []
        """Of all that has been written."""
        self._store = store
        # A subgraph's names must differ from all those around it.
        names = (f"inner:{serial}" for serial in itertools.count())
        self._fresh = (name for name in names if name not in main.specs)

    def info(self, name: str, spec: Spec) -> onnx.ValueInfoProto:
        self.specs.append(spec)
        return helper.make_value_info(name, type_of_spec(spec))

    def fill(self, proto: onnx.GraphProto, graph: Graph, names: Mapping[str, str]) -> None:
        """With the graph's nodes and arrays, under these names where they have one."""
        self.specs += graph.specs.values()
        proto.node.extend(self._node(node.rewired(names)) for node in graph.nodes)
        for name, array in {**graph.constants, **graph.defaults}.items():
            proto.initializer.append(self._store(array, names.get(name, name)))

    def _subgraph(self, body: Body, captured: Sequence[str]) -> onnx.GraphProto:
        graph = body.graph
        names = {name: next(self._fresh) for name in graph.specs}
        names.update(zip(graph.inputs[body.arity :], captured, strict=True))
        own = itertools.zip_longest(graph.inputs[: body.arity], body.declared_inputs)
        proto = helper.make_graph([], "body", [self.info(names[x], spec) for x, spec in own], [])
        self.fill(proto, graph, names)
        for name, declared in zip(graph.outputs, body.declared, strict=True):
            # ONNX Runtime's Scan needs the rank of each output.
            output = self.info(next(self._fresh), declared or any_size(graph.specs.get(name)))
            proto.output.append(output)
            proto.node.append(helper.make_node("Identity", [names[name]], [output.name]))
        return proto

    def _node(self, node: Node) -> onnx.NodeProto:
        op = node.op
        if isinstance(op, Standard):
            return _wired(op.proto, node)
        if isinstance(op, OnnxOperator):
            return _wrapped(_wired(op.proto, node), op.opsets[domain_of(op.proto.domain)])
        if isinstance(op, Key):
            return helper.make_node(
                KEY.name, [], node.outputs, node.name, domain=custom.DOMAIN, stream=op.stream
            )
        if not isinstance(op, OpDef):
            return self._construct(node, op)
        proto = helper.make_node(op.name, node.inputs, node.outputs, node.name, None, custom.DOMAIN)
        proto.attribute.extend(_op_attributes(op, node.attributes))
        return proto

    def _construct(self, node: Node, construct: Construct) -> onnx.NodeProto:
        """Its fields have ONNX's names."""
        fields: dict[str, Any] = attrs.asdict(construct, recurse=False)  # type: ignore[arg-type]
        if isinstance(construct, BatchedScan):
            fields = {"body": construct.body, "directions": construct.scan_input_directions}
        if isinstance(construct, Scan):
            fields["num_scan_inputs"] = len(construct.scan_input_axes)
        inputs = list(node.inputs)
        for name, value in reversed(list(fields.items())):
            if isinstance(value, Body):
                own = len(inputs) - value.captures
                fields[name], inputs = self._subgraph(value, inputs[own:]), inputs[:own]
            elif isinstance(value, np.dtype):
                fields[name] = helper.np_dtype_to_tensor_dtype(value)
            elif name == "type" and value is not None:
                fields[name] = type_of_spec(value)
            elif value == ():
                del fields[name]
        op_type = "Scan" if isinstance(construct, Scan) else construct.name
        while inputs[-1:] == [ABSENT] and op_type != "Loop":
            inputs.pop()
        proto = helper.make_node(op_type, inputs, node.outputs, node.name, **fields)
        proto.domain = construct.domain
        return _wrapped(proto, 8) if isinstance(construct, BatchedScan) else proto


def _element_type(spec: Spec) -> int:
    if hasattr(spec, "element"):
        return _element_type(spec.element)  # type: ignore[union-attr]
    dtype = getattr(spec, "dtype", None)
    return 0 if dtype is None else helper.np_dtype_to_tensor_dtype(dtype)


def _wired(template: onnx.NodeProto, node: Node) -> onnx.NodeProto:
    """A copy of `template` with the node's names. An output without a name stays so."""
    proto = copy_of(template)
    outputs = iter(node.outputs)
    proto.name = node.name
    proto.input[:] = node.inputs
    proto.output[:] = [next(outputs) if name else "" for name in proto.output]
    return proto


def _op_attributes(op: OpDef, values: Mapping[str, Any]) -> Iterator[AttributeProto]:
    for attribute in op.attributes:
        name, kind, value = attribute.name, attribute.kind, values[attribute.name]
        if value is None:
            continue
        if kind in ("float", "floats") and is_rounded(value):
            value = numpy_helper.from_array(np.array(value))
        elif kind == "dtype":
            value = helper.np_dtype_to_tensor_dtype(value)
        listed = _LIST_TYPES.get(kind, AttributeProto.INTS) if isinstance(value, tuple) else None
        yield helper.make_attribute(name, value, attr_type=listed)


def _wrapped(proto: onnx.NodeProto, opset: int) -> onnx.NodeProto:
    """A model has one opset for each domain, so a node of another says which it means."""
    proto.attribute.append(helper.make_attribute(custom.DOMAIN_ATTRIBUTE, domain_of(proto.domain)))
    proto.attribute.append(helper.make_attribute(custom.OPSET_ATTRIBUTE, opset))
    proto.domain = custom.DEFERRED_DOMAIN
    return proto
