"""onnx's Backend interface: `prepare(model, "CPU").run(inputs)`. Results are NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU, require_cupy
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.session import Session
from opsreg.onnx.loading import load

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


class _Backend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        return _Prepared(Session(load(model), device=device.lower()))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        untyped = onnx.helper.make_empty_tensor_value_info
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [untyped(name) for name in dict.fromkeys(names)],
            [untyped(name) for name in node.output if name],
        )
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        opset = onnx.helper.make_opsetid(node.domain, 1 if node.domain else version)
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device).run(feeds)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        if not device.startswith("CUDA"):
            return device == "CPU"
        try:
            require_cupy()
        except OpError:
            return False
        return True


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device
