"""`load`: from a file or a ModelProto to a graph."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from opsreg.core.errors import Mismatch, OpError
from opsreg.core.registry import Registry, as_registry
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.graph.constructs.bodies import any_shape
from opsreg.graph.draft import Draft
from opsreg.graph.ir import Graph, Spec, UnrankedSpec, describe, spec_of_array
from opsreg.graph.labels import filled_in, labelled
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.onnx.custom import PINNED_KEY, UNRANKED_KEY, UNTYPED_KEY, listed_names
from opsreg.onnx.importer import Importer, Scope
from opsreg.onnx.package import onnx
from opsreg.onnx.schemas import opsets_of
from opsreg.onnx.structure import defined_names
from opsreg.onnx.survey import local_functions, require_supported
from opsreg.onnx.tensors import TensorReader, spec_of_type
from opsreg.onnx.wire import slim_model

Model: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

LARGEST_FILE = 2**31
"""Protocol Buffers' limit. A larger model keeps its weights in external data."""
SLIMMED_FILE = 2**20


def load(
    model: Model,
    *,
    registry: Registry | None = None,
    max_tensor_bytes: int = MAX_TENSOR_BYTES,
) -> Graph:
    """The graph of an ONNX model, checked as far as is possible without running it.

    A stored tensor of more than `max_tensor_bytes` is refused before it is read.
    """
    return graph_of(*read_source(model), registry, max_tensor_bytes)


def read_source(model: Model) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the file that it came from."""
    if isinstance(model, onnx.ModelProto):
        return model, None
    if isinstance(model, bytes | bytearray | memoryview):
        return _parsed(bytes(model)), None
    if not isinstance(model, str | os.PathLike):
        raise Mismatch("model", "a path, bytes or a ModelProto", type(model).__name__)
    try:
        return _read(Path(model)), Path(model)
    except (OSError, ValueError) as error:
        raise OpError(f"{os.fspath(model)}: {getattr(error, 'strerror', error)}") from None


def graph_of(
    model: onnx.ModelProto,
    path: Path | None,
    registry: Registry | None = None,
    max_tensor_bytes: int = MAX_TENSOR_BYTES,
) -> Graph:
    try:
        return _imported(model, TensorReader(path, max_tensor_bytes), registry)
    except OpError as error:
        if path is not None:
            error.args = (f"{path}: {error}",)
        raise


def _read(path: Path) -> onnx.ModelProto:
    size = path.stat().st_size
    if size > LARGEST_FILE:
        raise OpError("not an ONNX model: it is larger than 2 GiB")
    if size >= SLIMMED_FILE:
        with contextlib.suppress(OSError, ValueError, DecodeError):  # it may be text, or damaged
            return _with_graph(slim_model(path))
    data = path.read_bytes()
    try:
        return _parsed(data)  # `save` writes binary under any name
    except OpError:
        form = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
        if form in (None, "protobuf"):
            raise
    try:
        if form == "onnxtxt":  # whose serializer would warn that it is experimental
            model = onnx.parser.parse_model(data.decode())
        else:
            model = onnx.serialization.registry.get(form).deserialize_proto(data, onnx.ModelProto())
    except Exception as error:  # each format has errors of its own
        raise OpError(f"not an ONNX model in the format {form}: {str(error)[:300]}") from None
    return _with_graph(model)


def _parsed(data: bytes) -> onnx.ModelProto:
    try:
        return _with_graph(onnx.ModelProto.FromString(data))
    except DecodeError:
        raise OpError("not an ONNX model, or a truncated one") from None


def _with_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.HasField("graph"):
        raise OpError("not an ONNX model, or a truncated one: it has no graph")
    return model


def model_opsets(model: onnx.ModelProto) -> dict[str, int]:
    if not model.opset_import and not 0 < model.ir_version < 3:
        raise OpError("the model names no opset: it may be truncated")
    return opsets_of(model.opset_import) or {"": 1}


def _imported(model: onnx.ModelProto, tensors: TensorReader, registry: Registry | None) -> Graph:
    opsets = model_opsets(model)
    require_supported(model, opsets, as_registry(registry))
    draft = Draft(registry, defined_names(model.graph))
    draft.pinned.update(listed_names(model, PINNED_KEY))
    importer = Importer(draft, opsets, tensors, local_functions(model))
    stored = importer.initializers(model.graph)
    scope: Scope = {}
    made_up = listed_names(model, UNRANKED_KEY), listed_names(model, UNTYPED_KEY)
    for each in model.graph.input:
        spec, default = labelled(_declared(each, *made_up), each.name), stored.get(each.name)
        if default is not None:
            _compare(f"input {each.name!r}", spec, spec_of_array(default), is_strict=True)
        # Before IR version 4 every weight had to be listed as an input too.
        if default is None or model.ir_version >= 4:
            scope[each.name] = draft.input(each.name, spec, stored.pop(each.name, None))
    scope.update({name: draft.constant(array, name) for name, array in stored.items()})
    importer.nodes(model.graph.node, scope, keep_names=True)
    for each in model.graph.output:
        if each.name not in draft.specs:
            raise OpError(f"nothing defines the output {each.name!r}")
        declared, inferred = _declared(each, *made_up), draft.specs[each.name]
        is_ours = model.producer_name == "opsreg"
        if is_ours and isinstance(declared, TensorSpec) and isinstance(inferred, TensorSpec):
            # It may have been saved before an op's dtype was corrected.
            declared = TensorSpec(declared.shape, inferred.dtype)
        _compare(f"output {each.name!r}", declared, inferred, is_strict=False)
        if each.name not in draft.inputs:
            draft.specs[each.name] = filled_in(inferred, _without_sizes(declared))
    return draft.graph([each.name for each in model.graph.output])


def _declared(value: onnx.ValueInfoProto, unranked: set[str], untyped: set[str]) -> Spec:
    """The spec of an input or output, without what `save` had to make up."""
    spec = None if value.name in untyped else spec_of_type(value.type)
    return any_shape(spec) if value.name in unranked else spec


def _compare(what: str, declared: Spec, actual: Spec, *, is_strict: bool) -> None:
    """A conflict of dtypes is an error, and one of shapes a warning unless `is_strict`."""
    if not isinstance(declared, TensorSpec | UnrankedSpec) or not isinstance(actual, TensorSpec):
        return
    conflict = f"{what} is declared as {describe(declared)}, but is {describe(actual)}"
    # Exporters write an empty shape for one that they do not know.
    shape = declared.shape if isinstance(declared, TensorSpec) else ()
    is_misshapen = bool(shape) and shapes_differ(shape, actual.shape)
    if declared.dtype != actual.dtype or (is_misshapen and is_strict):
        raise OpError(conflict)
    if is_misshapen:
        warnings.warn(conflict, stacklevel=5)


def _without_sizes(declared: Spec) -> Spec:
    """A declared output's sizes are often those of the example that the exporter traced."""
    if not isinstance(declared, TensorSpec):
        return declared
    if not declared.shape:
        return UnrankedSpec(declared.dtype)
    return TensorSpec([d if isinstance(d, str) else None for d in declared.shape], declared.dtype)
