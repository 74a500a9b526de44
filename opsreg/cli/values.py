"""Arrays and attributes as they are written on a command line, and .npy and .npz files."""

import ast
import contextlib
import math
import reprlib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, INTEGERS, Array, DType
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.files import atomic_write

_WORDS = {
    "nan": math.nan,
    "inf": math.inf,
    "infinity": math.inf,
    "true": True,
    "false": False,
    "null": None,
    "none": None,
}


class _WordsAsConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_WORDS[word]) if word in _WORDS else node


def read_literal(text: str) -> Any:
    """A Python or JSON literal, in which nan and inf are numbers. Any other text is itself."""
    try:
        return ast.literal_eval(_WordsAsConstants().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def read_input(text: str) -> Any:
    """An inline value as Python objects, or else the array in the file of that name."""
    value = read_literal(text)
    if value != text:
        return value
    try:
        with Path(text).open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        expected = 'a .npy file or a value such as "[[1, -2], [3, 4]]"'
        shown = text if len(text) < 300 else reprlib.repr(text)
        raise OpError(f"expected {expected}, got {shown} ({error.strerror})") from None
    except Exception as error:  # a damaged header raises whatever Python's parser does
        raise OpError(f"cannot read {text} as a .npy file: {error}") from None
    return array.astype(object) if array.dtype.kind == "U" else array


def with_dtype(value: Any, dtype: DType) -> Array:
    """An inline value in `dtype`. Floats are rounded, but no integer is cut or wrapped."""
    try:
        with np.errstate(all="ignore"):
            array = np.array(value, dtype)
        if dtype not in INTEGERS or np.array_equal(array, value):
            return array
    except (ValueError, TypeError, OverflowError):
        pass
    raise OpError(f"expected an array that {dtype} can hold, got {reprlib.repr(value)}")


def save_arrays(paths: Sequence[Path], arrays: Sequence[Array]) -> None:
    """Write each array as a .npy file. No file is replaced until all have been written."""
    if len(paths) != len(arrays) or len({path.resolve() for path in paths}) != len(paths):
        given = ", ".join(map(str, paths))
        raise OpError(f"--out: expected {len(arrays)}, a file for each output, got {given}")
    with contextlib.ExitStack() as stack:
        for path, array in zip(paths, arrays, strict=True):
            np.save(stack.enter_context(atomic_write(path)), _storable(array, str(path)))


def _storable(array: Array, name: str) -> Array:
    if array.dtype.type.__module__ != "numpy":
        hint = "; use float32" if array.dtype in FLOATS else ""
        raise OpError(f"cannot write {name}: .npy files cannot hold {array.dtype}{hint}")
    return array.astype(str) if array.dtype.hasobject else array


def read_feeds(path: Path, inputs: Iterable[Any]) -> dict[str, Any]:
    """A .npz file's arrays, put together for the ONNX inputs that `flattened` takes apart."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays: dict[str, Any] = dict(archive)
    except Exception as error:  # damage shows as an error of zipfile, zlib or Python's parser
        raise OpError(f"cannot read {path} as a .npz file: {error}") from None
    for each in inputs:
        if each.type.HasField("sequence_type"):
            elements = arrays[each.name] = list(arrays.get(each.name, ()))
            while (key := f"{each.name}/{len(elements)}") in arrays:
                elements.append(arrays.pop(key))
        parts = f"{each.name}/keys", f"{each.name}/values"
        if each.type.HasField("map_type") and all(part in arrays for part in parts):
            keys, values = (arrays.pop(part).ravel().tolist() for part in parts)
            if len(keys) != len(values):
                raise Mismatch(parts[1], f"{len(keys)} values, one for each key", len(values))
            arrays[each.name] = dict(zip(keys, values, strict=True))
    return arrays


def flattened(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """A sequence is NAME/0, NAME/1 and so on, and a map NAME/keys and NAME/values.

    An empty optional is left out.
    """
    for name, value in values.items():
        if isinstance(value, list):
            yield from flattened({f"{name}/{i}": element for i, element in enumerate(value)})
        elif isinstance(value, dict):
            for part, items in ("keys", list(value)), ("values", list(value.values())):
                array = np.array(items)
                yield f"{name}/{part}", array.astype(object) if array.dtype.kind == "U" else array
        elif value is not None:
            yield name, value


def write_archive(path: Path, values: Mapping[str, Any]) -> None:
    """Unlike `numpy.savez`, it takes any name, "file" included."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in flattened(values):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, _storable(array, f"{name!r} to {path}"))


def write_file(path: Path, contents: bytes) -> None:
    with atomic_write(path) as file:
        file.write(contents)
