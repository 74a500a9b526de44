"""The file format of saved layers.

An .npz holds `format_version`, `layers` and one array for each parameter, named `INDEX.NAME`.
`layers` is a JSON list of records. The last is the saved layer, and a record refers to the layers
inside it by their index, so a layer that is used twice is stored once.
"""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from opsreg.core.dtypes import FLOAT32, Array, is_bfloat16
from opsreg.core.errors import OpError
from opsreg.core.files import atomic_write
from opsreg.dispatch.arrays import is_cupy

FORMAT_VERSION = 1


@attrs.frozen
class Record:
    """One layer: the name of its class, and the constructor's arguments."""

    kind: str
    settings: Mapping[str, Any]
    parameters: Mapping[str, Array]
    children: Sequence[int] = ()


def write_archive(path: str | os.PathLike[str], records: Sequence[Record]) -> None:
    layers = [attrs.asdict(attrs.evolve(record, parameters={})) for record in records]
    arrays: dict[str, Any] = {}
    for index, record in enumerate(records):
        layers[index]["parameters"] = list(record.parameters)
        arrays |= {f"{index}.{name}": _storable(v) for name, v in record.parameters.items()}
    arrays |= {"format_version": FORMAT_VERSION, "layers": json.dumps(layers)}
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def _storable(value: Array) -> Array:
    """.npy has no bfloat16, and float32 holds it exactly."""
    array = value.get() if is_cupy(value) else value
    return array.astype(FLOAT32) if is_bfloat16(array.dtype) else array


def read_archive(path: str | os.PathLike[str]) -> list[Record]:
    """The records in a file. Damage raises whatever zipfile, NumPy or json makes of it."""
    with Path(path).open("rb") as file:
        # NumPy stops reading a member where its header says, which may be short of the checksum.
        if (member := zipfile.ZipFile(file).testzip()) is not None:
            raise zipfile.BadZipFile(f"bad checksum for {member}")
        file.seek(0)
        arrays = dict(np.load(file, allow_pickle=False))
    if (version := arrays["format_version"].item()) != FORMAT_VERSION:
        raise OpError(f"expected format version {FORMAT_VERSION}, got {version!r}")
    return [
        Record(**{**layer, "parameters": {n: arrays[f"{index}.{n}"] for n in layer["parameters"]}})
        for index, layer in enumerate(json.loads(arrays["layers"].item()))
    ]
