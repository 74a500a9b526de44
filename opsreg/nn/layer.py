"""What every layer has."""

import abc
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOAT32, Array, is_bfloat16
from opsreg.core.errors import Mismatch
from opsreg.core.files import atomic_write
from opsreg.core.spec import Dim, Shape
from opsreg.dispatch.arrays import is_cupy

FORMAT_VERSION = 1
"""Of saved layers. `opsreg.nn.loading` describes the file."""


class Layer(abc.ABC):
    """A function with parameters. It keeps nothing of its inputs: `backward` is given them again.

    `parameters` maps names to arrays, and `backward` sets `gradients` under the same names.
    """

    parameters: dict[str, Array]
    gradients: dict[str, Array]
    _layers: tuple["Layer", ...] = ()
    """Those inside it."""

    def __init__(self) -> None:
        self.parameters = {}
        self.gradients = {}

    @property
    def inplace(self) -> bool:
        """Whether `forward` overwrites its input."""
        return False

    @abc.abstractmethod
    def forward(self, x: Array) -> Array:
        """The output for `x`."""

    @abc.abstractmethod
    def backward(self, x: Array, g: Array) -> Array:
        """The gradient of `x`, given `g`, that of the output. It also sets `gradients`.

        `x` is the array that was passed to `forward`, as `forward` left it.
        """

    @abc.abstractmethod
    def output_shape(self, shape: Iterable[Dim]) -> Shape:
        """Check an input's shape and give the output's. A size may be a name or None."""

    def clear_state(self) -> None:
        """Drop the gradients. The parameters stay."""
        self.gradients = {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the layer to an .npz file, whole or not at all. `opsreg.nn.load` reads it."""
        layers, records = list(dict.fromkeys(self._innermost_first())), []
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for index, layer in enumerate(layers):
            own, children = layer._own_parameters(), list(map(layers.index, layer._layers))
            record = {"kind": type(layer).__name__, "settings": layer._settings()}
            records.append({**record, "parameters": list(own), "children": children})
            arrays |= {f"{index}.{name}": _storable(value) for name, value in own.items()}
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, layers=json.dumps(records), **arrays)

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, other than the parameters."""
        return {}

    def _own_parameters(self) -> dict[str, Array]:
        return {}

    def _innermost_first(self) -> Iterator["Layer"]:
        kind = type(self)
        if not kind.__module__.startswith(f"{__package__}."):
            raise Mismatch("layer", "one of opsreg.nn's own", kind.__name__).within("save", "layer")
        for layer in self._layers:
            yield from layer._innermost_first()
        yield self

    def _checked(self, setting: Attribute, value: Any) -> Any:
        try:
            return setting.convert(value)
        except Mismatch as mismatch:
            raise mismatch.within(type(self).__name__, "attribute") from None

    def __repr__(self) -> str:
        given = (f"{name}={v!r}" for name, v in self._settings().items() if v is not None)
        return f"{type(self).__name__}({', '.join(given)})"


def _storable(value: Array) -> Array:
    """.npy has no bfloat16, and float32 holds it exactly."""
    array = value.get() if is_cupy(value) else value
    return array.astype(FLOAT32) if is_bfloat16(array.dtype) else array
