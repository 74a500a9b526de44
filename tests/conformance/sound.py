"""Right implementations, as people write them: in the input's own dtype, with its rounding."""

import numpy as np
import scipy.special


def lrelu(x, alpha):
    return np.where(x < 0, alpha * x, x)


def lrelu_bp(x, g, alpha):
    return np.where(x < 0, alpha * g, g)


def lrelu_bp_other_side(x, g, alpha):
    return np.where(x > 0, g, alpha * g)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


def elu_bp(x, g, alpha):
    return np.where(x >= 0, g, g * alpha * np.exp(x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate):
    if approximate == "none":
        return x * scipy.special.ndtr(x).astype(x.dtype)
    cubic = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x * sigmoid(cubic if approximate == "tanh" else 1.702 * x)


def aligned(x, alpha, shared_axes):
    shared = [axis if axis > 0 else axis + x.ndim - 1 for axis in shared_axes]
    shape = [1 if axis in (0, *shared) else n for axis, n in enumerate(x.shape)]
    return alpha.reshape(shape), (0, *set(shared))


def prelu(x, alpha, shared_axes):
    return lrelu(x, aligned(x, alpha, shared_axes)[0])


def prelu_bp(x, alpha, g, shared_axes):
    slopes, axes = aligned(x, alpha, shared_axes)
    terms = np.where(x < 0, g * x, 0).astype(np.promote_types(x.dtype, "float32"))
    return lrelu_bp(x, g, slopes), terms.sum(axes).reshape(alpha.shape).astype(x.dtype)


def total(x, axis):
    return x.sum(axis, np.promote_types(x.dtype, "float32"), keepdims=True)


def shifted(x, axis):
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def softmax(x, axis):
    e = np.exp(shifted(x, axis))
    return (e / total(e, axis)).astype(x.dtype)


def softmax_bp(x, g, axis):
    s = softmax(x, axis)
    return s * (g - total(s * g, axis).astype(x.dtype))


def log_softmax(x, axis):
    z = shifted(x, axis)
    return z - np.log(total(np.exp(z), axis)).astype(x.dtype)


def layer_norm(x, gain, bias, axes, epsilon, channels_first, variance=None):
    def fitted(array):
        return array.reshape(array.shape + (1,) * (x.ndim - 1 - array.ndim) * channels_first)

    wide = x.astype(np.promote_types(x.dtype, "float32"))
    spread = np.sqrt((variance or np.var)(wide, axis=axes, keepdims=True) + epsilon)
    y = (wide - wide.mean(axes, keepdims=True)) / spread * fitted(gain)
    return (y if bias is None else y + fitted(bias)).astype(x.dtype)


def matmul(x, y, transpose_x, transpose_y, transpose_z, alpha, beta):
    z = (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)
    return alpha * (z.mT if transpose_z and x.ndim > 1 and y.ndim > 1 else z)


IMPLEMENTATIONS = {
    "lrelu": lrelu,
    "lrelu_bp": lrelu_bp,
    "lrelu_bp/other side": lrelu_bp_other_side,
    "leakyreluderivative": lambda x, alpha: np.where(x < 0, alpha, np.where(x >= 0, 1, x)),
    "elu": elu,
    "elu_bp": elu_bp,
    "relu": lambda x, cutoff: np.maximum(x, cutoff),
    "relu_bp": lambda x, g, cutoff: g * (x >= cutoff),
    "hardsigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "sigmoid": sigmoid,
    "sigmoid_bp": lambda x, g: g * sigmoid(x) * sigmoid(-x),
    "tanh": np.tanh,
    "tanh_bp": lambda x, g: g / np.cosh(x) ** 2,
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "swish": lambda x: x * sigmoid(x),
    "swish_bp": lambda x, g: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "cube": lambda x: x**3,
    "gelu": gelu,
    "prelu": prelu,
    "prelu_bp": prelu_bp,
    "softmax": softmax,
    "softmax_bp": softmax_bp,
    "log_softmax": log_softmax,
    "log_softmax_bp": lambda x, g, axis: g - softmax(x, axis) * total(g, axis).astype(x.dtype),
    "layer_norm": layer_norm,
    "matmul": matmul,
    "add": np.add,
    "divide": np.divide,
    "maximum": np.maximum,
    "floor": np.floor,
    "less": np.less,
}
