"""`export`: from a graph to an ONNX file with standard operators only."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import Array, bit_width
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.files import atomic_write
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.registry import GLOBAL, lookup
from opsreg.graph.draft import Draft
from opsreg.graph.ir import Graph, spec_of_array
from opsreg.onnx.converters import PAIR_OF_OP
from opsreg.onnx.loading import LARGEST_FILE
from opsreg.onnx.lowering import has_forms, lowered
from opsreg.onnx.saving import Store, give_shapes, model_of, require_one_file, weights_of
from opsreg.onnx.schemas import usable_opset
from opsreg.onnx.standard import NoFormError
from opsreg.onnx.structure import all_nodes
from opsreg.onnx.wire import refer

OLDEST_OPSET = 13
DEFAULT_OPSET = 21

_LARGEST_WEIGHTS = LARGEST_FILE - 2**26
"""The most that one file takes, with room left for the nodes."""
_SMALLEST_EXTERNAL = 1024
"""Smaller tensors stay in the model, where shape inference can read them."""
_PAGE = 4096


def export(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    opset: int | None = None,
    external_data: bool = False,
) -> None:
    """Write a graph with standard operators only, whole or not at all.

    Without `opset` it is 21, or the first later one that has a form for every op. The weights go
    to `PATH.data` if they are too large for one file, or if `external_data` is true.
    """
    if not isinstance(path, str | os.PathLike):
        raise Mismatch("path", "a path", type(path).__name__)
    standard, opset = _standard_graph(graph, opset)
    if not external_data and sum(x.nbytes for x in weights_of(standard)) < _LARGEST_WEIGHTS:
        with atomic_write(path) as file:
            file.write(_serialized(_model(standard, opset), path))
        return
    beside, alias = _data_paths(Path(path))
    with atomic_write(path) as file, atomic_write(beside) as data:
        store = partial(_stored_outside, data, beside.name)
        file.write(_serialized(_model(standard, opset, store), path))
        # The model must be safely written before the old data is replaced.
        file.flush()
        os.fsync(file.fileno())
        if alias.resolve() != beside.resolve():
            alias.unlink(missing_ok=True)
            alias.symlink_to(os.path.relpath(beside, alias.parent))


def _data_paths(path: Path) -> tuple[Path, Path]:
    """Where the data goes, and where a reader that opens `path` looks for it.

    They differ if `path` is a link into another folder. The model must load by either name.
    """
    beside = Path(f"{path.resolve()}.data")
    alias = path.parent.resolve() / beside.name
    if not beside.resolve().is_relative_to(beside.parent):
        raise OpError(f"cannot write {path}: {beside} is a link out of the model's folder")
    is_own = alias.name == f"{path.name}.data"
    if alias.exists() and alias.resolve() != beside.resolve() and not is_own:
        raise OpError(f"cannot write {path}: {alias} would be taken for its data")
    return beside, alias


def exported(graph: Graph, opset: int | None = None, folds_empty: bool = True) -> onnx.ModelProto:
    """The model that `export` writes, in memory."""
    return _model(*_standard_graph(graph, opset, folds_empty))


def model_of_call(
    op: str | OpDef,
    inputs: Sequence[Array | None],
    attributes: Mapping[str, Any],
    opset: int | None = None,
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The standard model of one call, and its feeds. Raises `NoFormError` if there is none.

    `inputs` are NumPy arrays or None, in declared order. Host inputs become constants.
    """
    op, draft = lookup(GLOBAL, op), Draft()
    feeds, values = {}, []
    slots = op.input_slots(max(len(inputs), len(op.inputs)))
    for position, (part, given) in enumerate(zip(slots, inputs, strict=False)):
        array = None if given is None else np.array(given, order="C")
        if array is None or part.host:
            values.append(None if array is None else draft.constant(array))
        else:
            name = f"x{position}"
            feeds[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
            values.append(draft.input(name, spec_of_array(feeds[name])))
    mark = draft.mark()
    results = as_tuple(draft.op(op, *values, **attributes))
    names = [f"y{position}" for position in range(len(results))]
    draft.name(results, names, mark)
    # The model is to test a runtime's operators, on empty arrays too.
    return exported(draft.graph(names), opset, folds_empty=False), feeds


def onnx_operators(op: OpDef) -> tuple[str, ...]:
    """What ONNX calls an op. Nothing if it is exported as several operators, or not at all."""
    return (PAIR_OF_OP[op.name].op_type,) if has_forms(op) and op.name in PAIR_OF_OP else ()


def _standard_graph(graph: Graph, opset: int | None, folds_empty: bool = True) -> tuple[Graph, int]:
    """In this opset, or else in the first that has a form for every op."""
    if not isinstance(graph, Graph):
        raise Mismatch("graph", "a Graph", type(graph).__name__)
    newest, lower = usable_opset(""), partial(lowered, graph, folds_empty=folds_empty)
    if opset is not None:
        opset = int(Attribute("opset", "int").convert(opset))
        if not OLDEST_OPSET <= opset <= newest:
            raise Mismatch("opset", f"from {OLDEST_OPSET} to {newest}", opset)
        return lower(opset), opset
    for each in range(DEFAULT_OPSET, newest):
        try:
            return lower(each), each
        except NoFormError:
            if each == DEFAULT_OPSET:
                lower(newest)  # if even that fails, its error names the fewest ops
    return lower(newest), newest


def _model(graph: Graph, opset: int, store: Store = numpy_helper.from_array) -> onnx.ModelProto:
    model = model_of(graph, {"": opset}, store=store)
    give_shapes(model.graph.output)
    _name_apart(list(all_nodes(model.graph.node)))
    return model


def _serialized(model: onnx.ModelProto, path: str | os.PathLike[str]) -> bytes:
    serialized: bytes = model.SerializeToString()
    require_one_file(len(serialized), path)
    return serialized


def _stored_outside(data: BinaryIO, location: str, array: Array, name: str) -> TensorProto:
    """A large tensor goes to `data`, which the model knows as `location`."""
    if array.nbytes < _SMALLEST_EXTERNAL or array.dtype.hasobject:
        return numpy_helper.from_array(array, name)
    # onnx packs the types of less than a byte, but could not hold the largest of the others.
    is_packed = bit_width(array.dtype) < 8
    raw = numpy_helper.from_array(array).raw_data if is_packed else np.ravel(array).view("u1").data
    data.write(bytes(-data.tell() % _PAGE))  # so that a runtime can map it
    tensor = TensorProto(name=name, dims=array.shape)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    refer(tensor, location, data.tell(), len(raw))
    data.write(raw)
    return tensor


def _name_apart(nodes: Sequence[onnx.NodeProto]) -> None:
    """Nodes that come from one share its name, which runtimes refuse."""
    taken = {node.name for node in nodes}
    seen: Counter[str] = Counter()
    for node in nodes:
        stem = node.name
        if stem and seen[stem]:
            while (name := f"{stem}/{seen[stem]}") in taken:
                seen[stem] += 1
            taken.add(name)
            node.name = name
        seen[stem] += 1
