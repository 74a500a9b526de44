"""onnx's Backend interface: `prepare(model, "CPU").run(inputs)`. Results are NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx.backend.base import BackendRep, namedtupledict

from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.session import Session, parsed_device
from opsreg.onnx.loading import load, model_opsets
from opsreg.onnx.schemas import domain_of, schema_for, usable_opset
from opsreg.onnx.survey import require_supported

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._outputs = namedtupledict("Outputs", session.graph.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, or a list in the model's order."""
        graph = self._session.graph
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            required = [name for name in graph.inputs if name not in graph.defaults]
            names = required if len(given) <= len(required) else graph.inputs
            if len(given) > len(names):
                raise OpError(f"surplus feed: expected {len(names)} inputs, got {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        results = self._session.run(inputs)
        return self._outputs(*(moved(results[name], CPU) for name in graph.outputs))


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
    return _Prepared(Session(load(model), device=_device_name(device)))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> Any:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> Any:
    names = list(filter(None, node.input))
    feeds = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
    untyped = onnx.helper.make_empty_tensor_value_info
    outputs = [untyped(name) for name in node.output if name]
    graph = onnx.helper.make_graph([node], "node", [*map(untyped, dict.fromkeys(names))], outputs)
    opsets = {"": kwargs.get("opset_version", usable_opset(""))}
    if domain := domain_of(node.domain):
        opsets[domain] = _opset_for(node, domain, kwargs.get("opset_version"))
    imports = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
    return run_model(onnx.helper.make_model(graph, opset_imports=imports), feeds, device)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        require_supported(model, model_opsets(model), None)
    except OpError:
        return False
    return supports_device(device)


def supports_device(device: str) -> bool:
    try:
        parsed_device(_device_name(device))
    except OpError:
        return False
    return True


def _device_name(device: str) -> str:
    """onnx's name for a device as a Session's."""
    name = str(device).lower()
    return "cpu" if name == "cpu:0" else name


def _opset_for(node: onnx.NodeProto, domain: str, asked: int | None) -> int:
    """Of another domain: the one asked for, or else the newest that has the node's attributes."""
    newest = usable_opset(domain)
    if asked is not None and asked <= newest and schema_for(domain, node.op_type, asked):
        return asked
    names = {attribute.name for attribute in node.attribute}
    for opset in range(newest, 1, -1):
        schema = schema_for(domain, node.op_type, opset)
        if schema and not schema.source.deprecated and names <= schema.attribute_types.keys():
            return opset
    return 1
