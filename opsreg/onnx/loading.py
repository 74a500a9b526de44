"""`load`: from a file or a ModelProto to a graph."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from opsreg.core.errors import Mismatch, OpError
from opsreg.core.registry import Registry
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.graph.bodies import any_shape
from opsreg.graph.draft import Draft
from opsreg.graph.ir import Graph, Spec, UnrankedSpec, describe, spec_of_array
from opsreg.graph.labels import filled_in, labelled
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.onnx.custom import PINNED_KEY, UNRANKED_KEY, listed_names
from opsreg.onnx.importer import Importer, Scope
from opsreg.onnx.schemas import opsets_of
from opsreg.onnx.structure import defined_names
from opsreg.onnx.survey import local_functions, require_supported
from opsreg.onnx.tensors import TensorReader, spec_of_type

LARGEST_FILE = 2**31
"""Protocol Buffers' limit. A larger model keeps its weights in external data."""


def load(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    registry: Registry | None = None,
    max_tensor_bytes: int = MAX_TENSOR_BYTES,
) -> Graph:
    """The graph of an ONNX model, checked as far as is possible without running it.

    A stored tensor of more than `max_tensor_bytes` is refused before it is read.
    """
    if isinstance(model, bytes | onnx.ModelProto):
        proto = _parsed(model) if isinstance(model, bytes) else model
        return _imported(proto, TensorReader(None, max_tensor_bytes), registry)
    if not isinstance(model, str | os.PathLike):
        raise Mismatch("model", "a path, bytes or a ModelProto", type(model).__name__)
    proto = read_model(model)
    try:
        return _imported(proto, TensorReader(Path(model).parent, max_tensor_bytes), registry)
    except OpError as error:
        error.args = (f"{os.fspath(model)}: {error}",)
        raise


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        if Path(path).stat().st_size > LARGEST_FILE:
            raise OpError("not an ONNX model: it is larger than 2 GiB")
        return _parsed(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise OpError(f"{os.fspath(path)}: {getattr(error, 'strerror', error)}") from None


def _parsed(data: bytes) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise OpError("not an ONNX model, or a truncated one") from None
    if not model.HasField("graph"):
        raise OpError("not an ONNX model, or a truncated one: it has no graph")
    return model


def model_opsets(model: onnx.ModelProto) -> dict[str, int]:
    if not model.opset_import and not 0 < model.ir_version < 3:
        raise OpError("the model names no opset: it may be truncated")
    return opsets_of(model.opset_import) or {"": 1}


def _imported(model: onnx.ModelProto, tensors: TensorReader, registry: Registry | None) -> Graph:
    opsets = model_opsets(model)
    require_supported(model, opsets, registry)
    draft = Draft(registry, defined_names(model.graph))
    draft.pinned.update(listed_names(model, PINNED_KEY))
    importer = Importer(draft, opsets, tensors, local_functions(model))
    stored = importer.initializers(model.graph)
    scope: Scope = {}
    unranked = listed_names(model, UNRANKED_KEY)
    for each in model.graph.input:
        spec, default = labelled(spec_of_type(each.type), each.name), stored.get(each.name)
        if each.name in unranked:
            spec = any_shape(spec)
        if default is not None:
            for conflict in _conflicts(f"input {each.name!r}", spec, spec_of_array(default)):
                raise OpError(conflict)
        # Before IR version 4 every weight had to be listed as an input too.
        if default is None or model.ir_version >= 4:
            scope[each.name] = draft.input(each.name, spec, stored.pop(each.name, None))
    scope.update({name: draft.constant(array, name) for name, array in stored.items()})
    importer.nodes(model.graph.node, scope, keep_names=True)
    for each in model.graph.output:
        if each.name not in draft.specs:
            raise OpError(f"nothing defines the output {each.name!r}")
        declared, inferred = labelled(spec_of_type(each.type), each.name), draft.specs[each.name]
        for conflict in _conflicts(f"output {each.name!r}", declared, inferred):
            warnings.warn(conflict, stacklevel=3)
        if each.name not in draft.inputs:
            draft.specs[each.name] = filled_in(inferred, _without_sizes(declared))
    return draft.graph([each.name for each in model.graph.output])


def _conflicts(what: str, declared: Spec, actual: Spec) -> Iterator[str]:
    """Yields a conflict of shapes, if there is one. One of dtypes is always an error."""
    if not isinstance(declared, TensorSpec | UnrankedSpec) or not isinstance(actual, TensorSpec):
        return
    conflict = f"{what} is declared as {describe(declared)}, but is {describe(actual)}"
    if declared.dtype != actual.dtype:
        raise OpError(conflict)
    # Exporters write an empty shape for one that they do not know.
    shape = declared.shape if isinstance(declared, TensorSpec) else ()
    if shape and shapes_differ(shape, actual.shape):
        yield conflict


def _without_sizes(declared: Spec) -> Spec:
    """A declared output's sizes are often those of the example that the exporter traced."""
    if not isinstance(declared, TensorSpec):
        return declared
    if not declared.shape:
        return UnrankedSpec(declared.dtype)
    return TensorSpec([d if isinstance(d, str) else None for d in declared.shape], declared.dtype)
