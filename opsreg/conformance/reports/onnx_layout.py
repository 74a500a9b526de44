"""Writes a case as onnx's own tests are laid out, for a runtime in any language."""

import json
import tempfile
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from opsreg.conformance.examples import Example
from opsreg.core.dtypes import Array
from opsreg.onnx.exporting import model_of_call
from opsreg.onnx.standard import NoFormError


def write_example(example: Example, folder: Path) -> bool:
    """Write a new folder, whole or not at all. False if ONNX cannot express the case."""
    if not all(np.isfinite(each).all() for each in example.tolerances):
        return False
    try:
        model, feeds = model_of_call(example.op, example.inputs, example.attributes)
    except NoFormError:
        return False
    files = {"model.onnx": model.SerializeToString(), "data.json": _description(example)}
    for number, part in enumerate(model.graph.input):
        files[f"test_data_set_0/input_{number}.pb"] = _tensor(feeds[part.name], part.name)
    for number, part in enumerate(model.graph.output):
        files[f"test_data_set_0/output_{number}.pb"] = _tensor(example.outputs[number], part.name)
        files[f"tolerance_{number}.pb"] = _tensor(example.tolerances[number], part.name)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        draft = Path(scratch, folder.name)
        (draft / "test_data_set_0").mkdir(parents=True)
        for name, contents in files.items():
            (draft / name).write_bytes(contents)
        draft.rename(folder)
    return True


def _tensor(array: Array, name: str) -> bytes:
    serialized: bytes = numpy_helper.from_array(np.asarray(array), name).SerializeToString()
    return serialized


def _description(example: Example) -> bytes:
    """With an rtol and an atol that allow at least what each element's own tolerance does."""
    pairs = zip(example.outputs, example.tolerances, strict=True)
    inexact = [(abs(y[t > 0].astype(float)), t[t > 0]) for y, t in pairs if t.any()]
    sizes, allowed = map(np.concatenate, zip((np.empty(0),) * 2, *inexact, strict=True))
    is_large = (sizes >= np.median(sizes) if sizes.size else sizes > 0) & (sizes > allowed)
    rtol = float((allowed[is_large] / sizes[is_large]).max(initial=0))
    document = {
        "op": example.op,
        "dtype": example.dtype,
        "rtol": rtol,
        "atol": float((allowed - rtol * sizes)[~is_large].max(initial=0)),
        "reference": "independent" if example.is_independent else "self-consistent",
    }
    return json.dumps(document, indent=1).encode() + b"\n"
