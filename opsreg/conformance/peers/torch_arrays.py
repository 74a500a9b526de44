"""PyTorch's elementwise, reducing, reshaping and indexing ops, by opsreg's names and arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

F = torch.nn.functional
Function = Callable[..., Any]


def need(condition: Any, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"PyTorch has no {what}")


def _listed(values: Any) -> list[int]:
    return list(map(int, np.ravel(values)))


def _one(value: Any) -> int:
    return _listed(value)[0]


def _binary(function: Function) -> Function:
    def apply(x: Any, y: Any) -> Any:
        need(x.dtype == y.dtype, "such promotion")
        return function(x, y)

    return apply


def _gelu(x: Any, approximate: str) -> Any:
    if approximate == "sigmoid":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate=approximate)


def _prelu(x: Any, alpha: Any, shared_axes: tuple[int, ...]) -> Any:
    """PyTorch has one slope for each channel, so the axes that are not shared become that one."""
    shared = {axis if axis > 0 else axis + x.ndim - 1 for axis in shared_axes}
    own = [axis for axis in range(1, x.ndim) if axis not in shared]
    places = list(range(1, len(own) + 1))
    moved = x.movedim(own, places)
    channels = moved.reshape(len(x), alpha.numel(), *moved.shape[len(own) + 1 :])
    return F.prelu(channels, alpha.reshape(-1)).reshape(moved.shape).movedim(places, own)


def _divide(x: Any, y: Any) -> Any:
    if x.is_floating_point():
        return x / y
    # It would stop the whole process with SIGFPE.
    need(not ((x == torch.iinfo(x.dtype).min) & (y == -1)).any(), "quotient that overflows")
    return torch.div(x, y, rounding_mode="trunc")


def _cast(x: Any, dtype: Any) -> Any:
    target = getattr(torch, dtype.name)
    if x.is_floating_point() and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        need(((x > limits.min - 1.0) & (x < float(limits.max))).all(), "rule out of range")
    return x.to(target)


_SAME_NAME = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan log log1p "
    "neg digamma lgamma reciprocal sigmoid sign sin sinh sqrt tan tanh ones_like zeros_like"
)
_ACTIVATIONS = ("celu", "elu", "hardswish", "hardtanh", "mish", "selu", "softplus", "softsign")
_OF_TWO = {
    **{name: name for name in ("add", "subtract", "multiply", "maximum", "minimum", "fmod", "pow")},
    **{name: name for name in ("less", "less_equal", "greater", "greater_equal")},
    **{name: name for name in ("atan2", "igamma", "igammac")},
    **{f"bitwise_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"boolean_{name}": f"logical_{name}" for name in ("and", "or", "xor")},
    "equals": "eq",
    "not_equals": "ne",
    "floormod": "remainder",
    "shift_bits": "bitwise_left_shift",
    "rshift_bits": "bitwise_right_shift",
}
_ELEMENTWISE: dict[str, Function] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: getattr(F, name) for name in _ACTIVATIONS},
    **{name: _binary(getattr(torch, theirs)) for name, theirs in _OF_TWO.items()},
    "biasadd": lambda x, b, channels_first: x + b.view(-1, *[1] * (x.ndim - 2) * channels_first),
    "bitcast": lambda x, dtype: x.view(getattr(torch, dtype.name)),
    "boolean_not": torch.logical_not,
    "cast": _cast,
    "clip": lambda x, low, high: torch.clamp(x, low, high),
    "crelu": lambda x: F.relu(torch.cat([x, -x], dim=-1)),
    "cube": lambda x: x**3,
    "divide": _binary(_divide),
    "geglu": lambda x, value, approximate: _gelu(x, approximate) * value,
    "gelu": _gelu,
    "hardsigmoid": lambda x: F.hardsigmoid(1.2 * x),
    "identity": torch.clone,
    "lrelu": lambda x, alpha: F.leaky_relu(x, alpha),
    "prelu": _prelu,
    "rectifiedtanh": lambda x: F.relu(torch.tanh(x)),
    "relu": lambda x, cutoff: F.threshold(x, cutoff, cutoff) if cutoff else F.relu(x),
    "relu6": lambda x, cutoff: F.hardtanh(x, cutoff, 6),
    "rint": torch.round,
    "select": lambda condition, x, y: torch.where(condition, x, y),
    "swiglu": lambda x, value: F.silu(x) * value,
    "swish": F.silu,
    "thresholdedrelu": lambda x, theta: F.threshold(x, theta, 0),
    "toggle_bits": torch.bitwise_not,
    "zeta": _binary(torch.special.zeta),
}


def _reduction(reduce: Function, x: Any, given: Any, axes: Any, keepdims: bool, like: Any) -> Any:
    need(x.is_floating_point() or reduce is not torch.logsumexp, "such reduction of integers")
    axes = _listed(given) if np.size(given) and given is not None else axes
    axes = list(range(x.ndim) if axes is None else axes)
    need(axes, "reduction over no axis")
    return reduce(x, axes).to(x.dtype).reshape(like.shape)


def _prod(x: Any, axes: list[int]) -> Any:
    return x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)


def _scan(scan: Function) -> Function:
    return lambda x, given, axis: scan(x, axis if given is None else _one(given), dtype=x.dtype)


def _search(search: Function) -> Function:
    return lambda x, axis, keepdims, like: search(x, axis).reshape(like.shape)


def _spread(measure: Function, x: Any, axes: Any, keepdims: bool, correction: Any) -> Any:
    need(axes != () and x.numel() > correction, "spread of nothing")
    return measure(x, axes, correction=correction, keepdim=keepdims)


_REDUCING: dict[str, Function] = {
    "variance": partial(_spread, torch.var),
    "standard_deviation": partial(_spread, torch.std),
    "reduce_sum": partial(_reduction, torch.sum),
    "reduce_mean": partial(_reduction, torch.mean),
    "reduce_prod": partial(_reduction, _prod),
    "reduce_max": partial(_reduction, torch.amax),
    "reduce_min": partial(_reduction, torch.amin),
    "reduce_norm1": partial(_reduction, lambda x, axes: torch.linalg.vector_norm(x, 1, axes)),
    "reduce_norm2": partial(_reduction, lambda x, axes: torch.linalg.vector_norm(x, 2, axes)),
    "reduce_logsumexp": partial(_reduction, torch.logsumexp),
    "argmax": _search(torch.argmax),
    "argmin": _search(torch.argmin),
    "cumsum": _scan(torch.cumsum),
    "cumprod": _scan(torch.cumprod),
    "logcumsumexp": lambda x, axis: torch.logcumsumexp(x, axis),
    "top_k": lambda x, k, axis, largest: torch.topk(x, _one(k), axis, largest),
}


def _split(x: Any, sizes: Any, parts: int, axis: int, uneven: bool) -> Any:
    pieces = x.chunk(parts, axis) if sizes is None else x.split(_listed(sizes), axis)
    need(sizes is not None or len(pieces) == parts, "empty chunks")
    return pieces


def _slice(x: Any, starts: Any, ends: Any, steps: Any, axes: Any) -> Any:
    index, count = [slice(None)] * x.ndim, np.size(starts)
    bounds = zip(_listed(starts), _listed(ends), _listed(steps or [1] * count), strict=True)
    for axis, each in zip(range(count) if axes is None else _listed(axes), bounds, strict=True):
        index[axis] = slice(*each)
    return x[tuple(index)]


def _pad(x: Any, pads: Any, value: Any, axes: Any, mode: str) -> Any:
    widths = np.zeros((x.ndim, 2), int)
    pairs = pads if np.ndim(pads) == 2 else np.reshape(pads, (2, -1)).T
    widths[slice(None) if axes is None else _listed(axes)] = pairs
    need(value is None or not value.requires_grad, "gradient of the border's value")
    if mode == "constant":
        return F.pad(x, _listed(widths[::-1]), value=0 if value is None else value.item())
    need(widths.min() >= 0, "cropping before a border")
    theirs = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
    return F.pad(x[None, None], _listed(widths[::-1]), theirs)[0, 0]


def _shuffle(shuffle: Function, x: Any, block_size: int, mode: str) -> Any:
    need(mode == "CRD", "DCR order")
    need(x.numel(), "shuffle of an empty image")
    return shuffle(x, block_size)


def _reshape(x: Any, _: Any = None, *, like: Any, copy_zeros: Any = 0, axis: Any = 0) -> Any:
    return x.reshape(like.shape)


def _from_zero(indices: Any, length: int) -> Any:
    """Most of PyTorch's ops take no negative index."""
    return torch.where(indices.long() < 0, indices.long() + length, indices.long())


def _gather(x: Any, indices: Any, axis: int, like: Any) -> Any:
    return x.index_select(axis, _from_zero(indices, x.shape[axis]).flatten()).reshape(like.shape)


def _scatter(x: Any, indices: Any, updates: Any, axis: int, reduction: str) -> Any:
    indices = _from_zero(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    theirs = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
    return x.scatter_reduce(axis, indices, updates, theirs[reduction])


def _tuples(indices: Any) -> tuple[Any, ...]:
    need(indices.shape[-1], "empty index")
    return tuple(indices.long().unbind(-1))


def _put(x: Any, indices: Any, updates: Any, reduction: str) -> Any:
    need(reduction in ("none", "add"), f"index_put with {reduction}")
    return x.index_put(_tuples(indices), updates, accumulate=reduction == "add")


_MOVING: dict[str, Function] = {
    **dict.fromkeys(("reshape", "squeeze", "expand_dims", "flatten_2d"), _reshape),
    "broadcast_to": lambda x, shape, like: x.expand(like.shape),
    "concat": lambda *xs, axis: torch.cat(xs, axis),
    "depth_to_space": partial(_shuffle, F.pixel_shuffle),
    "space_to_depth": partial(_shuffle, F.pixel_unshuffle),
    "flip": lambda x, axes: x.flip(tuple(range(x.ndim)) if axes is None else axes),
    "roll_axes": lambda x, shifts, axes: x.roll(shifts, axes),
    "stack": lambda *xs, axis: torch.stack(xs, axis),
    "unstack": lambda x, axis: x.unbind(axis),
    "matrix_diag": torch.diag_embed,
    "matrix_diag_part": lambda x: x.diagonal(0, -2, -1),
    "gather": _gather,
    "gather_elements": lambda x, i, axis: x.gather(axis, _from_zero(i, x.shape[axis])),
    "gather_nd": lambda x, indices: x[_tuples(indices)],
    "nonzero": lambda x: torch.nonzero(x).T,
    "pad": _pad,
    "scatter_elements": _scatter,
    "scatter_nd_update": _put,
    "split": _split,
    "strided_slice": _slice,
    "tile": lambda x, repeats: x.repeat(_listed(repeats)),
    "transpose": lambda x, perm: x.permute(list(range(x.ndim))[::-1] if perm is None else perm),
    "trilu": lambda x, k, upper: (x.triu if upper else x.tril)(0 if k is None else _one(k)),
}


def _matmul(
    x: Any, y: Any, transpose_x: bool, transpose_y: bool, transpose_z: bool = False, alpha: Any = 1
) -> Any:
    z = (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)
    z = z.mT if transpose_z and min(x.ndim, y.ndim) > 1 else z
    return z if alpha == 1 else alpha * z


def _dft(x: Any, length: Any, axis: Any, inverse: bool, onesided: bool) -> Any:
    signal = x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])
    transform = getattr(torch.fft, "i" * inverse + "r" * onesided + "fft")
    along = (-2 if axis is None else _one(axis)) % x.ndim
    y = transform(signal, None if length is None else _one(length), along)
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]


def _stft(x: Any, step: Any, window: Any, frame_length: Any, onesided: bool) -> Any:
    if x.ndim == 3:
        x = x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])
    length = len(window) if window is not None else _one(frame_length or x.shape[1])
    window = torch.ones(length, dtype=x.real.dtype) if window is None else window
    options = {"center": False, "onesided": onesided, "return_complex": True}
    return torch.view_as_real(torch.stft(x, length, _one(step), window=window, **options).mT)


def _window(make: Function, size: Any, *, periodic: bool, dtype: Any, **shape: Any) -> Any:
    return make(_one(size), periodic, **shape, dtype=getattr(torch, dtype.name))


def _determinant(x: Any) -> Any:
    need(x.numel(), "determinant of nothing")
    return torch.linalg.det(x)


FUNCTIONS: dict[str, Function] = {
    **_ELEMENTWISE,
    **_REDUCING,
    **_MOVING,
    **dict.fromkeys(("matmul", "wrapping_matmul"), _matmul),
    "einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "matrix_determinant": _determinant,
    "contract": lambda a, b, a_axes, b_axes: torch.tensordot(a, b, (list(a_axes), list(b_axes))),
    "cross": _binary(torch.linalg.cross),
    "cholesky": torch.linalg.cholesky,
    "matrix_inverse": torch.linalg.inv,
    "log_matrix_determinant": lambda a: torch.linalg.slogdet(a)[1],
    "singular_values": torch.linalg.svdvals,
    "solve": lambda a, b, transpose: torch.linalg.solve(a.mT if transpose else a, b),
    "triangular_solve": lambda a, b, lower: torch.linalg.solve_triangular(a, b, upper=not lower),
    "dft": _dft,
    "stft": _stft,
    **{
        name: partial(_window, getattr(torch, name))
        for name in ("hann_window", "hamming_window", "blackman_window")
    },
}
