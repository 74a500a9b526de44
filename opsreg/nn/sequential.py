"""Layers in a chain."""

from collections.abc import Iterable, Iterator
from typing import Any

from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.spec import Dim, Shape, TensorSpec
from opsreg.dispatch.arrays import view_of
from opsreg.nn.layer import Layer


class Sequential(Layer):
    """Runs its layers in order. `parameters` and `gradients` have names such as "0.alpha".

    No activation is kept between calls: `backward` computes them again from `x`, so it is right
    for any earlier input. A layer that appears twice gets the sum of its gradients.
    """

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                mismatch = Mismatch("layers", "a layer in each argument", type(layer).__name__)
                raise mismatch.within("Sequential", "layers")
        self._layers = layers

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def parameters(self) -> dict[str, Array]:  # type: ignore[override]
        return _Joined({prefix: layer.parameters for layer, prefix in self._prefixes().items()})

    @property
    def gradients(self) -> dict[str, Array]:  # type: ignore[override]
        return _Joined({prefix: layer.gradients for layer, prefix in self._prefixes().items()})

    @property
    def inplace(self) -> bool:
        return bool(self._layers) and self._layers[0].inplace

    def forward(self, x: Array) -> Array:
        if self.inplace and hasattr(x, "shape"):
            self.output_shape(x.shape)  # a later layer's refusal must not find x overwritten
        given = x
        for position, (_, layer) in enumerate(self._leaves()):
            # What a first layer leaves in the caller's array is all that `backward` will have.
            x = layer.forward(_copy(x) if position and layer.inplace and x is given else x)
        return x

    def backward(self, x: Array, g: Array) -> Array:
        layers = [layer for _, layer in self._leaves()]
        totals: dict[Layer, dict[str, Array]] = {}
        for layer, seen in zip(layers[::-1], _replay(layers, x)[::-1], strict=True):
            g = layer.backward(seen, g)
            for name, later in totals.get(layer, {}).items():
                layer.gradients[name] += later
            totals[layer] = dict(layer.gradients)
        return g

    def output_shape(self, shape: Iterable[Dim]) -> Shape:
        result = TensorSpec(shape, FLOAT32).shape
        for layer in self._layers:
            result = layer.output_shape(result)
        return result

    def clear_state(self) -> None:
        for layer in self._layers:
            layer.clear_state()

    def _leaves(self, prefix: str = "") -> Iterator[tuple[str, Layer]]:
        """The layers that do the work, in running order, each with the prefix of its names."""
        for index, layer in enumerate(self._layers):
            if isinstance(layer, Sequential):
                yield from layer._leaves(f"{prefix}{index}.")
            else:
                yield f"{prefix}{index}.", layer

    def _prefixes(self) -> dict[Layer, str]:
        """Each layer once, so that an optimiser updates a shared one once."""
        first: dict[Layer, str] = {}
        for prefix, layer in self._leaves():
            first.setdefault(layer, prefix)
        return first

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._layers))})"


def _replay(layers: list[Layer], x: Array) -> list[Array]:
    """For each layer, its input as its `forward` leaves it."""
    seen: list[Array] = []
    for position, layer in enumerate(layers):
        if layer.inplace and position:  # a first layer has already overwritten x
            x = layer.forward(_copy(x) if x is seen[-1] else x)
        seen.append(x)
        if not layer.inplace and position < len(layers) - 1:
            x = layer.forward(x)
    return seen


def _copy(x: Array) -> Array:
    array: Array = view_of("x", x)
    return x if array is None else array.copy()


class _Joined(dict[str, Array]):
    """Several layers' dicts as one. Setting an entry sets it in its layer too."""

    def __init__(self, parts: dict[str, dict[str, Array]]) -> None:
        self._homes = {start + name: (part, name) for start, part in parts.items() for name in part}
        super().__init__({key: part[name] for key, (part, name) in self._homes.items()})

    def __setitem__(self, key: str, value: Array) -> None:
        if key not in self._homes:
            raise OpError(f"Sequential has no parameter {key!r}.{suggestion(key, self._homes)}")
        part, name = self._homes[key]
        part[name] = value
        super().__setitem__(key, value)

    def update(self, *others: Any, **named: Array) -> None:
        for key, value in dict(*others, **named).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, tied to no layer."""
        return dict, (dict(self),)
