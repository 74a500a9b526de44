"""`save`: from a graph to an ONNX file, with registry ops in the domain `opsreg`."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import opsreg
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.files import atomic_write
from opsreg.core.opdef import OpDef
from opsreg.graph.bodies import Body
from opsreg.graph.control import BatchedScan, Scan
from opsreg.graph.ir import Construct, Graph, Node, Spec
from opsreg.onnx import custom
from opsreg.onnx.importer import OnnxOperator
from opsreg.onnx.loading import LARGEST_FILE
from opsreg.onnx.schemas import domain_of
from opsreg.onnx.structure import copy_of
from opsreg.onnx.tensors import type_of_spec

_IR_VERSION = 10
_OPSET = 21
"""For control flow, sequences and optionals, which keep ONNX's own operators."""
_LIST_TYPES = {"floats": AttributeProto.FLOATS, "strs": AttributeProto.STRINGS}


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a graph as an ONNX file, whole or not at all. `load` reads it back."""
    if not isinstance(graph, Graph):
        raise Mismatch("graph", "a Graph", type(graph).__name__)
    size = sum(array.nbytes for array in (*graph.constants.values(), *graph.defaults.values()))
    if size >= LARGEST_FILE:
        raise OpError(f"cannot write {os.fspath(path)}: an ONNX file holds less than 2 GiB")
    opsets = {"": _OPSET, custom.DOMAIN: custom.VERSION, custom.DEFERRED_DOMAIN: custom.VERSION}
    model = helper.make_model(
        _Writer().main_graph(graph),
        opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        ir_version=_IR_VERSION,
        producer_name="opsreg",
        producer_version=opsreg.__version__,
    )
    helper.set_model_props(model, {custom.PINNED_KEY: json.dumps(sorted(graph.pinned))})
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def _info(name: str, spec: Spec) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_of_spec(spec))


def _tensors(arrays: Mapping[str, Any]) -> list[onnx.TensorProto]:
    return [numpy_helper.from_array(array, name) for name, array in arrays.items()]


class _Writer:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._serial = itertools.count()

    def _fresh(self) -> str:
        """A subgraph's names must differ from all those around it."""
        names = (f"inner:{serial}" for serial in self._serial)
        return next(name for name in names if name not in self._taken)

    def main_graph(self, graph: Graph) -> onnx.GraphProto:
        self._taken.update(graph.specs)
        return helper.make_graph(
            list(map(self._node, graph.nodes)),
            "graph",
            [_info(name, graph.specs[name]) for name in graph.inputs],
            [_info(name, graph.specs[name]) for name in graph.outputs],
            _tensors({**graph.constants, **graph.defaults}),
        )

    def _subgraph(self, body: Body, captured: Sequence[str]) -> onnx.GraphProto:
        graph = body.graph
        names = {name: self._fresh() for name in graph.specs}
        names.update(zip(graph.inputs[body.arity :], captured, strict=True))
        nodes = [self._node(node.rewired(names)) for node in graph.nodes]
        outputs = [_info(self._fresh(), spec) for spec in body.declared]
        for name, output in zip(graph.outputs, outputs, strict=True):
            nodes.append(helper.make_node("Identity", [names[name]], [output.name]))
        inputs = [_info(names[name], None) for name in graph.inputs[: body.arity]]
        constants = {names[name]: array for name, array in graph.constants.items()}
        return helper.make_graph(nodes, "body", inputs, outputs, _tensors(constants))

    def _node(self, node: Node) -> onnx.NodeProto:
        op = node.op
        if isinstance(op, OnnxOperator):
            return _deferred(node, op)
        if not isinstance(op, OpDef):
            return self._construct(node, op)
        proto = helper.make_node(
            op.name, node.inputs, node.outputs, node.name, domain=custom.DOMAIN
        )
        proto.attribute.extend(_op_attributes(op, node.attributes))
        return proto

    def _construct(self, node: Node, construct: Construct) -> onnx.NodeProto:
        fields = attrs.asdict(construct, recurse=False)  # type: ignore[arg-type]
        inputs = list(node.inputs)
        for name, value in reversed(fields.items()):
            if isinstance(value, Body):
                own = len(inputs) - value.captures
                fields[name], inputs = self._subgraph(value, inputs[own:]), inputs[:own]
            elif name == "type" and value is not None:
                fields[name] = type_of_spec(value)
            elif isinstance(value, np.dtype):
                fields[name] = helper.np_dtype_to_tensor_dtype(value)
        if isinstance(construct, Scan):
            fields["num_scan_inputs"] = len(construct.scan_input_axes)
        if isinstance(construct, BatchedScan):
            fields = {name: value for name, value in fields.items() if not name.startswith("scan")}
            fields["directions"] = construct.scan_input_directions
            return _wrapped(helper.make_node("Scan", inputs, node.outputs, node.name, **fields), 8)
        given = {name: value for name, value in fields.items() if value != ()}
        return helper.make_node(construct.name, inputs, node.outputs, node.name, **given)


def _op_attributes(op: OpDef, values: Mapping[str, Any]) -> Iterator[AttributeProto]:
    for attribute in op.attributes:
        name, kind, value = attribute.name, attribute.kind, values[attribute.name]
        if value is None:
            continue
        with np.errstate(over="ignore"):
            is_rounded = (
                kind in ("float", "floats") and (np.float32(value) != np.float64(value)).any()
            )
        if is_rounded:
            yield helper.make_attribute(name, numpy_helper.from_array(np.array(value)))
        elif kind == "dtype":
            yield helper.make_attribute(name, helper.np_dtype_to_tensor_dtype(value))
        elif isinstance(value, tuple):
            yield helper.make_attribute(
                name, value, attr_type=_LIST_TYPES.get(kind, AttributeProto.INTS)
            )
        else:
            yield helper.make_attribute(name, value)


def _deferred(node: Node, operator: OnnxOperator) -> onnx.NodeProto:
    proto = copy_of(operator.proto)
    outputs = iter(node.outputs)
    proto.name = node.name
    proto.input[:] = node.inputs
    proto.output[:] = [next(outputs) if name else "" for name in proto.output]
    return _wrapped(proto, operator.opsets[domain_of(proto.domain)])


def _wrapped(proto: onnx.NodeProto, opset: int) -> onnx.NodeProto:
    """A model has one opset for each domain, so a node of another says which it means."""
    proto.attribute.append(helper.make_attribute(custom.DOMAIN_ATTRIBUTE, domain_of(proto.domain)))
    proto.attribute.append(helper.make_attribute(custom.OPSET_ATTRIBUTE, opset))
    proto.domain = custom.DEFERRED_DOMAIN
    return proto
