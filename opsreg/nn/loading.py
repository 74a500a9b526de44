"""Rebuilds a saved layer.

An .npz holds `format_version`, `layers` and one array for each parameter, named `INDEX.NAME`.
`layers` is a JSON list of records. The last is the saved layer, and a record refers to the layers
inside it by their index, so a layer that is used twice is stored once.
"""

import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.nn.fixed import ELU, LeakyReLU
from opsreg.nn.layer import FORMAT_VERSION, Layer
from opsreg.nn.prelu import PReLU
from opsreg.nn.sequential import Sequential

_KINDS: dict[str, Callable[..., Layer]] = {
    kind.__name__: kind for kind in (ELU, LeakyReLU, PReLU, Sequential)
}


def load(path: str | os.PathLike[str]) -> Layer:
    """The layer that `save` wrote, with its parameters on the CPU. Nothing is unpickled."""
    name = os.fspath(path)
    try:
        with Path(path).open("rb") as file:
            # NumPy stops reading a member where its header says, perhaps short of the checksum.
            if (member := zipfile.ZipFile(file).testzip()) is not None:
                raise zipfile.BadZipFile(f"bad checksum for {member}")
            file.seek(0)
            return _rebuilt(dict(np.load(file, allow_pickle=False)))
    except (OpError, FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise OpError(f"cannot load {name}: {getattr(error, 'strerror', error)}") from error
    except Exception as error:  # zipfile, zlib, NumPy and json share no base class
        raise OpError(f"cannot load {name}: damaged, or not a saved layer ({error!r})") from error


def _rebuilt(arrays: dict[str, Array]) -> Layer:
    if (version := arrays["format_version"].item()) != FORMAT_VERSION:
        raise OpError(f"expected format version {FORMAT_VERSION}, got {version!r}")
    layers: list[Layer] = []
    for index, record in enumerate(json.loads(arrays["layers"].item())):
        if (kind := record["kind"]) not in _KINDS:
            raise OpError(f"expected a layer among {', '.join(_KINDS)}, got {kind!r}")
        children = [layers[child] for child in record.get("children", ())]
        parameters = {name: arrays[f"{index}.{name}"] for name in record["parameters"]}
        layers.append(_KINDS[kind](*children, **record["settings"], **parameters))
    return layers[-1]
