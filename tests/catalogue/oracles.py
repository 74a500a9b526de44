"""The reductions, norms, softmaxes and losses in plain NumPy. Give them float64.

They share no code with the definitions, or with the compiler that runs those.
"""

import math

import numpy as np


def sum_to_shape(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return x.sum(axis=axes, keepdims=True).reshape(shape)


def kept(function, x, axes):
    return function(x, axis=axes, keepdims=True)


def softmax(x, axis):
    e = np.exp(x - kept(np.max, x, axis))
    return e / kept(np.sum, e, axis)


def softmax_bp(x, g, axis):
    s = softmax(x, axis)
    return s * (g - kept(np.sum, s * g, axis))


def logsumexp(x, axes):
    top = kept(np.max, x, axes)
    # The largest term is exactly 1. Leaving it out of the sum keeps a tiny remainder's digits.
    others = kept(np.sum, np.where(x == top, 0, np.exp(x - top)), axes)
    return top + np.log1p(others + (kept(np.sum, x == top, axes) - 1))


def log_softmax(x, axis):
    shifted = x - kept(np.max, x, axis)
    return shifted - logsumexp(shifted, axis)


def log_softmax_bp(x, g, axis):
    return g - softmax(x, axis) * kept(np.sum, g, axis)


def share_of_ties(extreme, x, axes):
    is_extreme = x == kept(extreme, x, axes)
    return is_extreme / kept(np.sum, is_extreme, axes)


def norm2(x, axes):
    return np.sqrt(kept(np.sum, x * x, axes))


REDUCTIONS = {
    "sum": (lambda x, a: kept(np.sum, x, a), lambda x, a: 1),
    "mean": (lambda x, a: kept(np.mean, x, a), lambda x, a: 1 / math.prod(x.shape[i] for i in a)),
    "max": (lambda x, a: kept(np.max, x, a), lambda x, a: share_of_ties(np.max, x, a)),
    "min": (lambda x, a: kept(np.min, x, a), lambda x, a: share_of_ties(np.min, x, a)),
    "norm1": (lambda x, a: kept(np.sum, abs(x), a), lambda x, a: np.sign(x)),
    "norm2": (norm2, lambda x, a: x / norm2(x, a)),
    "sqnorm": (lambda x, a: kept(np.sum, x * x, a), lambda x, a: 2 * x),
    "logsumexp": (logsumexp, softmax),
}
"""Each one's result with its axes kept, and its slopes."""


def standardized(x, axes, epsilon):
    centred = x - kept(np.mean, x, axes)
    centred -= kept(np.mean, centred, axes)
    scale = 1 / np.sqrt(kept(np.mean, centred * centred, axes) + epsilon)
    return centred * scale, scale


def layer_norm(x, gain, bias, axes, epsilon=1e-5):
    return standardized(x, axes, epsilon)[0] * gain + bias


def layer_norm_bp(x, gain, bias, g, axes, epsilon=1e-5):
    z, scale = standardized(x, axes, epsilon)
    dz = g * gain
    dx = scale * (dz - kept(np.mean, dz, axes) - z * kept(np.mean, dz * z, axes))
    return dx, sum_to_shape(g * z, gain.shape), sum_to_shape(g, bias.shape)


def rms_norm(x, gain, axes, epsilon=1e-5):
    return x / np.sqrt(kept(np.mean, x * x, axes) + epsilon) * gain


def rms_norm_bp(x, gain, g, axes, epsilon=1e-5):
    scale = 1 / np.sqrt(kept(np.mean, x * x, axes) + epsilon)
    z, dz = x * scale, g * gain
    return scale * (dz - z * kept(np.mean, dz * z, axes)), sum_to_shape(g * z, gain.shape)


def _in_groups(groups, x, gain, bias):
    shape = (len(x), groups, x.shape[1] // groups, -1)
    return x.reshape(shape), gain.reshape(groups, -1, 1), bias.reshape(groups, -1, 1)


def group_norm(x, gain, bias, groups):
    return layer_norm(*_in_groups(groups, x, gain, bias), (2, 3)).reshape(x.shape)


def group_norm_bp(x, gain, bias, g, groups):
    grouped = _in_groups(groups, x, gain, bias)
    dx, dgain, dbias = layer_norm_bp(*grouped, g.reshape(grouped[0].shape), (2, 3))
    return dx.reshape(x.shape), dgain.ravel(), dbias.ravel()


def _per_channel(x, gain, bias):
    shape = (-1, *[1] * (x.ndim - 2))
    return gain.reshape(shape), bias.reshape(shape), (0, *range(2, x.ndim))


def batch_norm_training(x, gain, bias):
    gain, bias, axes = _per_channel(x, gain, bias)
    return layer_norm(x, gain, bias, axes), x.mean(axes), x.var(axes)


def batch_norm_training_bp(x, gain, bias, g):
    gain, bias, axes = _per_channel(x, gain, bias)
    dx, dgain, dbias = layer_norm_bp(x, gain, bias, g, axes)
    return dx, dgain.ravel(), dbias.ravel()


def softmax_cross_entropy(x, labels):
    return -np.take_along_axis(log_softmax(x, 1), labels[:, None], 1).mean()


def softmax_cross_entropy_bp(x, labels, g):
    numbers = np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    return g * (softmax(x, 1) - (numbers == labels[:, None])) / labels.size


def calls(random, shape):
    """Each op's name, inputs, attributes and oracle, on random axes of an array of this shape."""
    rank = len(shape)
    axes = tuple(random.choice(rank, random.integers(1, rank + 1), replace=False).tolist())
    x, g = (random.standard_normal(shape) for _ in "xg")
    gain, bias = (random.standard_normal(shape[random.integers(rank) :]) for _ in "gb")
    upstream = random.standard_normal(kept(np.sum, x, axes).shape)
    for name, (result, slopes) in REDUCTIONS.items():
        options = {"axes": axes, "keepdims": True}
        yield f"reduce_{name}", [x], options, lambda x, f=result: f(x, axes)
        yield (
            f"reduce_{name}_bp",
            [x, upstream],
            options,
            lambda x, g, f=slopes: np.broadcast_to(g * f(x, axes), x.shape),
        )
    labels = random.integers(shape[1], size=shape[:1] + shape[2:])
    channels = [random.standard_normal(shape[1]) for _ in "gb"]
    groups = max(n for n in (1, 2, 3, 5) if shape[1] % n == 0)
    for name, inputs, upstream, options in [
        ("softmax", [x], g, {"axis": axes[0]}),
        ("log_softmax", [x], g, {"axis": axes[0]}),
        ("layer_norm", [x + 3, gain, bias], g, {"axes": axes}),
        ("rms_norm", [x, gain], g, {"axes": axes}),
        ("group_norm", [x, *channels], g, {"groups": groups}),
        ("batch_norm_training", [x, *channels], g, {}),
        ("softmax_cross_entropy", [x, labels], np.array(0.75), {}),
    ]:
        for op, given in [(name, inputs), (f"{name}_bp", [*inputs, upstream])]:
            yield op, given, options, lambda *a, op=op, o=options: globals()[op](*a, **o)


def assert_matches(run, call, dtype, arrange=lambda x: x):
    """`run(name, *inputs, **attributes)` is within a few roundings of the oracle."""
    name, inputs, attributes, oracle = call
    inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs]
    expected = oracle(*(x if x.dtype.kind == "i" else x.astype(float) for x in inputs))
    actual = run(name, *map(arrange, inputs), **attributes)
    eps = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-6, "float64": 1e-13}[
        np.dtype(dtype).name
    ]
    for ours, theirs in zip(
        *(y if isinstance(y, tuple) else (y,) for y in (actual, expected)), strict=True
    ):
        assert ours.shape == theirs.shape, name
        is_in_range = abs(theirs) < (6e4 if dtype == "float16" else np.inf)
        error = abs(ours.astype(float) - theirs)[is_in_range]
        assert (error <= eps * abs(theirs).max() + 1e-7 * (dtype == "float16")).all(), name
