"""What every layer has."""

import abc
import os
from collections.abc import Iterable
from typing import Any

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch
from opsreg.core.spec import Dim, Shape
from opsreg.nn.archive import Record, write_archive


class Layer(abc.ABC):
    """A function with parameters. It keeps nothing of its inputs: `backward` is given them again.

    `parameters` maps names to arrays, and `backward` sets `gradients` under the same names.
    """

    parameters: dict[str, Array]
    gradients: dict[str, Array]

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
        records: dict[Layer, Record] = {}
        self._add_records(records)
        write_archive(path, list(records.values()))

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, other than the parameters."""
        return {}

    def _add_records(self, records: "dict[Layer, Record]") -> None:
        """Add this layer's record, after those of any layers inside it."""
        records[self] = Record(self._kind(), self._settings(), {})

    def _kind(self) -> str:
        kind = type(self)
        if not kind.__module__.startswith(f"{__package__}."):
            raise Mismatch("layer", "one of opsreg.nn's own", kind.__name__).within("save", "layer")
        return kind.__name__

    def _checked(self, setting: Attribute, value: Any) -> Any:
        try:
            return setting.convert(value)
        except Mismatch as mismatch:
            raise mismatch.within(type(self).__name__, "attribute") from None

    def __repr__(self) -> str:
        given = (f"{name}={v!r}" for name, v in self._settings().items() if v is not None)
        return f"{type(self).__name__}({', '.join(given)})"
