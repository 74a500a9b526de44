"""Rebuilds a saved layer."""

import os
from collections.abc import Callable

from opsreg.core.errors import OpError
from opsreg.nn.archive import read_archive
from opsreg.nn.fixed import ELU, LeakyReLU
from opsreg.nn.layer import Layer
from opsreg.nn.prelu import PReLU
from opsreg.nn.sequential import Sequential

_KINDS: dict[str, Callable[..., Layer]] = {
    kind.__name__: kind for kind in (ELU, LeakyReLU, PReLU, Sequential)
}


def load(path: str | os.PathLike[str]) -> Layer:
    """The layer that `save` wrote, with its parameters on the CPU. Nothing is unpickled."""
    name = os.fspath(path)
    layers: list[Layer] = []
    try:
        for record in read_archive(path):
            if record.kind not in _KINDS:
                raise OpError(f"expected a layer among {', '.join(_KINDS)}, got {record.kind!r}")
            children = [layers[index] for index in record.children]
            layers.append(_KINDS[record.kind](*children, **record.settings, **record.parameters))
        return layers[-1]
    except (OpError, FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise OpError(f"cannot load {name}: {getattr(error, 'strerror', error)}") from error
    except Exception as error:  # zipfile, zlib, NumPy and json share no base class
        raise OpError(f"cannot load {name}: damaged, or not a saved layer ({error!r})") from error
