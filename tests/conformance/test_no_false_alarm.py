"""Sound implementations pass, rounding and all."""

from functools import partial

import numpy as np
import pytest

import opsreg
from opsreg.conformance import check, replay
from opsreg.formula import exp, log1p, sqrt, tanh, where
from tests.conformance.sound import IMPLEMENTATIONS

# What PyTorch 2.13 really gets wrong on the CPU, as docs/conformance.md lists.
TORCH_FAULTS = {
    "gelu": {"tails", "special_values"},
    "gelu_bp": {"tails", "special_values"},
    **{f"{name}_bp": {"tails"} for name in ("rectifiedtanh", "sigmoid", "softsign", "tanh")},
}


@pytest.mark.parametrize(
    ("dtype", "effort"),
    [
        ("float32", "light"),
        *(
            pytest.param(x, "full", marks=pytest.mark.slow)
            for x in ("float16", "float32", "float64")
        ),
    ],
)
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_numpy(name, dtype, effort):
    report = check(name.split("/")[0], IMPLEMENTATIONS[name], [dtype], effort=effort)
    assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*TORCH_FAULTS, "elu_bp", "prelu_bp", "softmax_bp", "matmul", "max_pool", "top_k"]
)
def test_pytorch_fails_only_where_it_is_wrong(name):
    pytest.importorskip("torch")
    from opsreg.conformance.peers.pytorch import torch_implementations

    report = check(name, torch_implementations()[name], ["float32"])
    assert report.results[0].cases > 10
    assert {each.check for each in report.failures} <= TORCH_FAULTS.get(name, set()), report


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * tanh(log1p(exp(x))),
        lambda x: x - tanh(x),
        lambda x, y: sqrt(x * x + y * y),
        lambda x, slope=0.1, shift=0.3: where(x * slope + shift > 0, x, 0),
    ],
)
def test_the_kernels_of_a_formula_are_held_to_that_formula(formula):
    registry = opsreg.Registry()
    opsreg.elementwise(formula, name="mine", registry=registry)
    report = check("mine", dtypes=["float32"], effort="light", registry=registry)
    assert report.passed, report


def test_an_op_with_a_kernel_needs_no_samples():
    registry = opsreg.Registry()
    opsreg.declare(
        "wave",
        inputs=["x"],
        kernel=lambda x: x * np.sin(x),
        gradient=lambda x, g: g * (np.sin(x) + x * np.cos(x)),
        registry=registry,
    )
    report = check("wave", dtypes=["float16", "float32"], registry=registry)
    assert report.passed, report


def test_the_mean_of_two_close_numbers_may_be_rounded():
    inputs = [np.array([[-1.9523166813155717, -1.905288363214303]]), np.array([4.87]), None]
    replay("layer_norm", inputs, implementation=IMPLEMENTATIONS["layer_norm"])


@pytest.mark.parametrize(("name", "rounded"), [("floormod_bp", np.floor), ("fmod_bp", np.trunc)])
def test_a_step_that_spans_many_periods_says_nothing(name, rounded):
    def gradient(x, y, g):
        return g.copy(), -g * rounded(x / y)

    x = np.array([1.3815476, -6.187215, 11.828337, 590.90265, 2.5])
    y = np.array([9.600619e-08, -3.3067102e-09, 1.0877013e-05, 9.100974e-05, 0.7])
    replay(name, [x, y, np.ones(5)], implementation=gradient)
    with pytest.raises(AssertionError, match="finite differences give 1, got 2"):
        replay(name, [x, y, np.ones(5)], implementation=lambda x, y, g: gradient(x, y, 2 * g))


def test_the_slopes_of_class_weights_may_cancel_in_a_mean():
    """Logits near 0 give losses near ln 3, whose rounding errors outweigh their differences."""

    def gradient(x, labels, weights, g, error=0, **_):
        shares = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        chosen, total = np.eye(3, dtype=x.dtype)[labels], weights[labels].sum()
        losses = -np.log(shares[range(3), labels])
        dweights = (losses - losses @ weights[labels] / total + error) @ chosen
        return (shares - chosen) * weights[labels, None] * (g / total), dweights * (g / total)

    x = np.float32([[-5.4, -8.5, -9.9], [10, -25.7, -10.6], [-9.1, -13.9, 0.9]]) * np.float32(1e-7)
    inputs = [x, np.array([2, 0, 1]), np.float32([0.5, 2, 1.25]), np.float32(1.7)]
    replay("softmax_cross_entropy_bp", inputs)
    replay("softmax_cross_entropy_bp", inputs, implementation=gradient)
    with pytest.raises(AssertionError, match="dweights"):
        replay("softmax_cross_entropy_bp", inputs, implementation=partial(gradient, error=1e-5))


def test_a_derived_gradient_may_cancel_to_zero(registry):
    """With one point, each centre moves onto it wherever the centre was."""

    @opsreg.define(registry=registry, samples=[opsreg.Sample((1, 3), (4, 3))])
    def move_centres(x, centres):
        shares = opsreg.ops.softmax(
            -opsreg.ops.reduce_sum((x[:, None] - centres) ** 2, axes=-1) / 8
        )
        return shares.T @ x / opsreg.ops.reduce_sum(shares, axes=0)[:, None]

    def gradient(x, centres, g, error=0.0):
        dx, dcentres = opsreg.execute(
            "move_centres_bp", x, centres, g, registry=registry, kernel="cpu"
        )
        return dx, dcentres + np.float32(error)

    options = {"dtypes": ["float32"], "effort": "light", "registry": registry}
    for seed in range(4):
        report = check("move_centres_bp", gradient, seed=seed, **options)
        assert report.passed, report
    assert not check("move_centres_bp", lambda *xs: gradient(*xs, 1e-3), **options).passed


def test_a_gradient_may_overflow_with_its_definition_but_not_before():
    def infinite(predictions, *_, **__):
        return np.full_like(predictions, np.inf), -predictions / 2

    def inputs(prediction):
        return [np.float32([prediction]), np.float32([7]), None, np.float32([0.5])]

    replay("poisson_nll_loss_bp", inputs(89), {"reduction": "none"}, kernel="cpu")
    with pytest.raises(AssertionError, match="special_values"):
        replay("poisson_nll_loss_bp", inputs(88), {"reduction": "none"}, implementation=infinite)
