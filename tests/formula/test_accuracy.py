"""The float32 activations stay within 4 ULP, times the condition number where that exceeds 1."""

import numpy as np
import pytest
from scipy.special import expit, ndtr

from opsreg import execute
from tests.helpers import ulp

FLOAT32 = np.finfo(np.float32)


def rationaltanh(x):
    u = np.abs(2 * x / 3)
    rise = u + u**2 + 1.41645 * u**4
    return 1.7159 * np.sign(x) * rise / (1 + rise)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


REFERENCES = [
    ("cube", {}, lambda x: x * x * x),
    ("sigmoid", {}, expit),
    ("tanh", {}, np.tanh),
    ("softplus", {}, lambda x: np.logaddexp(0, x)),
    ("softsign", {}, lambda x: x / (1 + np.abs(x))),
    ("swish", {}, lambda x: x * expit(x)),
    ("mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x))),
    ("gelu", {}, lambda x: x * ndtr(x)),
    (
        "gelu",
        {"approximate": "tanh"},
        lambda x: x * expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x * x * x)),
    ),
    ("gelu", {"approximate": "sigmoid"}, lambda x: x * expit(1.702 * x)),
    ("rationaltanh", {}, rationaltanh),
    ("rectifiedtanh", {}, lambda x: np.maximum(np.tanh(x), 0)),
    ("lrelu", {}, lambda x: np.where(x < 0, 0.01 * x, x)),
    ("elu", {"alpha": 0.3}, lambda x: elu(x, 0.3)),
    ("selu", {}, lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    ("celu", {"alpha": 0.3}, lambda x: 0.3 * elu(x / 0.3, 1)),
    ("hardsigmoid", {}, lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    ("hardswish", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
]


def normal_floats(step):
    """Every `step`th normal float32 of either sign, and as many again where the curves bend."""
    first, last = np.float32([FLOAT32.tiny, FLOAT32.max]).view(np.uint32).tolist()
    spread = np.append(np.arange(first, last, step), last).astype(np.uint32).view(np.float32)
    dense = np.linspace(0.01, 10.5, spread.size) ** 2
    magnitudes = np.concatenate([spread, dense.astype(np.float32)])
    return np.concatenate([-magnitudes, magnitudes])


@pytest.mark.parametrize("step", [40_009, pytest.param(1009, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "attributes", "reference"), REFERENCES)
def test_sweep(name, attributes, reference, step):
    x = normal_floats(step)
    expected = reference(x.astype(np.float64))
    representable = np.abs(expected) <= FLOAT32.max
    x, expected = x[representable], expected[representable]
    moved = np.abs(reference(x.astype(np.float64) * (1 + 1e-9)) - expected) / 1e-9
    condition = moved / np.maximum(np.abs(expected), np.finfo(np.float64).tiny)
    unit = ulp(expected, "float32") * np.maximum(1, condition)
    for kernel in ("portable", "cpu"):
        errors = np.abs(execute(name, x, kernel=kernel, **attributes) - expected) / unit
        assert errors.max() <= 4, f"{kernel} at {x[errors.argmax()]!r}"
