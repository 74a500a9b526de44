"""PyTorch's activations and their gradients, as implementations to check."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np

from opsreg.core.dtypes import FLOATS, Array, as_dtype, is_bfloat16
from opsreg.core.errors import OpError

TORCH_DTYPES = FLOATS


@attrs.frozen
class TorchVersion:
    """PyTorch's version of an op, taking and returning NumPy arrays."""

    op: str

    def __call__(self, *inputs: Array, **attributes: Any) -> Any:
        torch = _torch()
        function = _functions(torch)[self.op.removesuffix("_bp")]
        run = _backward if self.op.endswith("_bp") else _forward
        return run(torch, function, *inputs, **attributes)


def torch_implementations() -> dict[str, TorchVersion]:
    names = (name + suffix for name in _functions(_torch()) for suffix in ("", "_bp"))
    return {name: TorchVersion(name) for name in names}


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise OpError("comparing with PyTorch needs it installed: pip install torch") from error
    return torch


def _functions(torch: Any) -> dict[str, Callable[..., Any]]:
    """PyTorch's own function with its defaults, composed only where an attribute demands it."""
    f = torch.nn.functional

    def gelu(x: Any, approximate: str) -> Any:
        if approximate == "sigmoid":
            return x * torch.sigmoid(1.702 * x)
        return f.gelu(x, approximate=approximate)

    def relu(x: Any, cutoff: float) -> Any:
        return f.threshold(x, cutoff, cutoff) if cutoff else f.relu(x)

    return {
        "celu": f.celu,
        "crelu": lambda x: f.relu(torch.cat([x, -x], dim=-1)),
        "cube": lambda x: x**3,
        "elu": f.elu,
        "gelu": gelu,
        "hardsigmoid": lambda x: f.hardsigmoid(1.2 * x),
        "hardswish": f.hardswish,
        "hardtanh": f.hardtanh,
        "identity": torch.clone,
        "log_softmax": lambda x, axis: f.log_softmax(x, axis),
        "lrelu": lambda x, alpha: f.leaky_relu(x, alpha),
        "mish": f.mish,
        "prelu": partial(_prelu, f),
        "rectifiedtanh": lambda x: f.relu(torch.tanh(x)),
        "relu": relu,
        "relu6": lambda x, cutoff: f.hardtanh(x, cutoff, 6),
        "selu": f.selu,
        "sigmoid": torch.sigmoid,
        "softmax": lambda x, axis: f.softmax(x, axis),
        "softplus": f.softplus,
        "softsign": f.softsign,
        "swish": f.silu,
        "tanh": torch.tanh,
        "thresholdedrelu": lambda x, theta: f.threshold(x, theta, 0),
    }


def _prelu(f: Any, x: Any, alpha: Any, shared_axes: tuple[int, ...]) -> Any:
    """PyTorch has one slope for each channel, so the axes that are not shared become that one."""
    shared = {axis if axis > 0 else axis + x.ndim - 1 for axis in shared_axes}
    own = [axis for axis in range(1, x.ndim) if axis not in shared]
    places = list(range(1, len(own) + 1))
    moved = x.movedim(own, places)
    channels = moved.reshape(len(x), alpha.numel(), *moved.shape[len(own) + 1 :])
    return f.prelu(channels, alpha.reshape(-1)).reshape(moved.shape).movedim(places, own)


def _forward(torch: Any, function: Callable[..., Any], *inputs: Array, **attributes: Any) -> Array:
    return _to_numpy(torch, function(*(_to_torch(torch, x) for x in inputs), **attributes))


def _backward(torch: Any, function: Callable[..., Any], *inputs: Array, **attributes: Any) -> Any:
    *xs, g = (_to_torch(torch, x) for x in inputs)
    y = function(*(x.requires_grad_() for x in xs), **attributes)
    return [_to_numpy(torch, dx.clone()) for dx in torch.autograd.grad(y, xs, g)]


def _to_torch(torch: Any, x: Array) -> Any:
    if not x.flags.writeable or any(stride < 0 for stride in x.strides):
        x = x.copy()  # PyTorch has no such views
    if is_bfloat16(x.dtype):
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def _to_numpy(torch: Any, y: Any) -> Array:
    if y.dtype == torch.bfloat16:
        return y.view(torch.int16).numpy().view(as_dtype("bfloat16"))
    return y.numpy()
