"""The layer that learns its slope."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOAT32, FLOATS, REALS, Array, compute_dtype
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import CPU, Device
from opsreg.core.opdef import Input
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.spec import Dim, Shape, TensorSpec, element_count
from opsreg.dispatch.api import infer
from opsreg.dispatch.arrays import as_array, device_of
from opsreg.dispatch.execution import execute
from opsreg.nn.layer import Layer

_PRELU = lookup(BUILTINS, "prelu")


class PReLU(Layer):
    """alpha * x below 0, else x, where `parameters["alpha"]` is learnt.

    By default there is one slope, for inputs of any rank. With `channels` there is one for each
    index of axis 1. With `shared_axes`, counted as the op `prelu` counts them, there is one for
    each position along the other axes but the first, and the first input decides how many that is.

    `alpha` is the starting value. An array gives each slope its own; without `channels` or
    `shared_axes` it broadcasts to the input from the right.
    """

    def __init__(
        self,
        channels: int | None = None,
        *,
        shared_axes: Sequence[int] | None = None,
        alpha: Array = 0.25,
    ) -> None:
        super().__init__()
        self._channels = self._checked(Attribute("channels", "int", None), channels)
        self._shared_axes = self._checked(Attribute("shared_axes", "ints", None), shared_axes)
        alpha = _as_array(Input("alpha"), alpha).copy()
        if self._channels is not None:
            if self._shared_axes is not None:
                raise OpError("PReLU: expected channels or shared_axes, got both", op="PReLU")
            if self._channels < 1:
                raise _refusal("channels", "1 or more, or None for one slope", channels)
            if alpha.shape not in ((), (self._channels,)):
                expected = f"a number or shape {(self._channels,)}"
                raise _refusal("alpha", expected, f"shape {alpha.shape}")
            alpha = _spread(alpha, (self._channels,))
        self.parameters["alpha"] = alpha

    def forward(self, x: Array) -> Array:
        x, slope, op, attributes = self._call(x)
        return _like(x, execute(op, x, slope, **attributes))

    def backward(self, x: Array, g: Array) -> Array:
        x, slope, op, attributes = self._call(x)
        dx, dslope = execute(f"{op}_bp", x, slope, g, **attributes)
        self.gradients = {"alpha": _like(self.parameters["alpha"], dslope)}
        return dx

    def output_shape(self, shape: Iterable[Dim]) -> Shape:
        x = TensorSpec(shape, FLOAT32)
        op, attributes = self._op(x.rank)
        alpha = TensorSpec(self._alpha_shape(x, self._alpha().shape), FLOAT32)
        output: TensorSpec = infer(op, x, alpha, **attributes)
        return output.shape

    def _alpha(self) -> Array:
        """The parameter, which an optimiser may have replaced with a number or a list."""
        return _as_array(Input("alpha"), self.parameters["alpha"])

    def _op(self, rank: int) -> tuple[str, dict[str, Any]]:
        if self._channels is not None:
            return "prelu", {"shared_axes": tuple(range(2, rank))}
        if self._shared_axes is not None:
            return "prelu", {"shared_axes": self._shared_axes}
        return "prelu_broadcast", {}

    def _call(self, x: Array) -> tuple[Array, Array, str, dict[str, Any]]:
        """The op's inputs, name and attributes. The parameter takes its size and x's device."""
        x = _as_array(Input("x", REALS), x)
        alpha = _moved(self._alpha(), device_of(x))
        if self._shared_axes is not None:
            alpha = _spread(alpha, self._alpha_shape(TensorSpec(x.shape, x.dtype), alpha.shape))
        self.parameters["alpha"] = alpha
        # The input decides the precision, so that a float64 slope does not widen a float32 model.
        dtype = compute_dtype(x.dtype) if x.dtype in FLOATS else alpha.dtype
        return x, alpha.astype(dtype, copy=False), *self._op(x.ndim)

    def _alpha_shape(self, x: TensorSpec, current: Shape) -> Shape:
        """The shape that alpha has once it has met x."""
        if self._shared_axes is None:
            return current
        infer(_PRELU, x, TensorSpec([None], FLOAT32), shared_axes=self._shared_axes)
        assert _PRELU.align is not None
        wanted: Shape = _PRELU.align({"x": x, "shared_axes": self._shared_axes})["alpha"]
        if current == ():
            return wanted
        # The op counts elements alone, and would lay slopes learnt as (3, 4) over (4, 3).
        if element_count(wanted) is not None and _squeezed(current) != _squeezed(wanted):
            raise _refusal("alpha", f"shape {wanted}, for x {x.shape}", f"shape {current}")
        return current

    def _settings(self) -> dict[str, Any]:
        return {"channels": self._channels, "shared_axes": self._shared_axes}

    def _own_parameters(self) -> dict[str, Array]:
        return {"alpha": self._alpha()}


def _refusal(argument: str, expected: str, actual: object) -> OpError:
    return Mismatch(argument, expected, actual).within("PReLU", argument)


def _as_array(part: Input, value: Any) -> Array:
    try:
        array = as_array(part, value)
    except Mismatch as mismatch:
        raise mismatch.within("PReLU", "array") from None
    if array.dtype not in part.dtypes:
        raise _refusal(part.name, f"a dtype among {part.dtypes}", array.dtype)
    return array


def _squeezed(shape: Shape) -> list[Dim]:
    return [size for size in shape if size != 1]


def _spread(alpha: Array, shape: Shape) -> Array:
    return alpha if alpha.shape == shape else device_of(alpha).xp.broadcast_to(alpha, shape).copy()


def _like(model: Array, result: Array) -> Array:
    return result.astype(model.dtype, copy=False) if model.dtype in FLOATS else result


def _moved(array: Array, device: Device) -> Array:
    if device_of(array) == device:
        return array
    host = array if isinstance(array, np.ndarray) else array.get()
    if device == CPU:
        return host
    with device.xp.cuda.Device(device.index):
        return device.xp.asarray(host)
