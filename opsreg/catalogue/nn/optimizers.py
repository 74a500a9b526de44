"""One step of an optimizer, as ONNX defines it: the new x, and then the new state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg.catalogue.checks import one_number
from opsreg.catalogue.composing import makes_one_call
from opsreg.core.dtypes import FLOAT64, FLOATS, INTEGERS
from opsreg.core.opdef import OpDef
from opsreg.declaring import Attribute, Family, Input, Output, Sample, TensorSpec
from opsreg.formula import sqrt
from opsreg.formula.expr import Expr

family = Family("optimizers")

_STATE = {"v": "The running average of gradients.", "h": "The running sum or average of squares."}
_EPSILON = Attribute("epsilon", "float", 1e-6, "Added to the square root of h.", range="[0, inf)")
_PENALTY = Attribute("norm_coefficient", "float", 0.0, "The L2 penalty.", range="[0, inf)")
_SQUARES = np.array([[0.5, 2.0, 0.125], [1.0, 0.25, 3.0]])


def _optimizer(
    doc: str, state: str, attributes: list[Attribute], **usual: Any
) -> Callable[[Callable[..., Any]], OpDef]:
    """`state` has a letter for each array of state, and `usual` the attributes of one sample."""
    arrays = [(2, 3), (2, 3), *(_SQUARES if each == "h" else (2, 3) for each in state)]
    rate, results = np.array(0.125), [f"new_{each}" for each in ["x", *state]]
    return family.define(
        doc=f"{doc}\n\nFirst, norm_coefficient * x is added to g.",
        inputs=[
            Input("rate", FLOATS, "The learning rate.", host=True),
            Input("step", INTEGERS, "How many steps came before.", host=True),
            "x",
            Input("g", FLOATS, "The gradient."),
            *(Input(each, FLOATS, _STATE[each]) for each in state),
        ],
        outputs=[Output(f"new_{each}", overwrites=(each,)) for each in ["x", *state]],
        attributes=attributes,
        shapes={"x": "*shape", **dict.fromkeys(["g", *state], "*#shape")}
        | dict.fromkeys(results, "*shape"),
        dtype_of=dict.fromkeys(results, "x"),
        constraints=[one_number("rate", 0), one_number("step")],
        gradient=False,
        samples=[
            Sample(rate, np.array(0), *arrays),
            Sample(rate, np.array(3), *arrays, norm_coefficient=0.25, **usual),
        ],
    )


def _step(outputs: int, attributes: list[Attribute]) -> Callable[[Callable[..., Any]], OpDef]:
    """A step's arithmetic, in float64 since a square of a gradient can leave float32."""
    return family.elementwise(
        outputs=[Output(f"y{position}") for position in range(outputs)],
        attributes=attributes,
        infer=lambda x: [TensorSpec(x.shape, x.dtype)] * outputs,
        precision=FLOAT64,
        derivative=False,
    )


def _number(setting: Any) -> np.float64:
    """NumPy's, which divides by 0 without raising."""
    return np.float64(setting.item())


@_step(2, [_EPSILON, _PENALTY])
def _adagrad(x: Expr, g: Expr, h: Expr, rate: Expr, **settings: Expr) -> Any:
    g = settings["norm_coefficient"] * x + g
    h = h + g * g
    return x - rate * g / (sqrt(h) + settings["epsilon"]), h


@_optimizer(
    "h gains g**2. Then x loses rate / (1 + step * decay_factor) * g / (sqrt(h) + epsilon).",
    "h",
    [Attribute("decay_factor", "float", 0.0, range="[0, inf)"), _EPSILON, _PENALTY],
    decay_factor=0.5,
)
@makes_one_call
def adagrad(rate: Any, step: Any, x: Any, g: Any, h: Any, **settings: float) -> Any:
    decay = 1 + _number(step) * settings.pop("decay_factor")
    return _adagrad(x, g, h, _number(rate) / decay, **settings)


_ADAM = [
    Attribute("alpha", "float", 0.9, range="[0, 1)"),
    Attribute("beta", "float", 0.999, range="[0, 1)"),
    _EPSILON,
    _PENALTY,
    Attribute(
        "norm_coefficient_post", "float", 0.0, "The part of x lost at the end.", range="[0, 1]"
    ),
]


@_step(3, _ADAM)
def _adam(x: Expr, g: Expr, v: Expr, h: Expr, rate: Expr, **settings: Expr) -> Any:
    alpha, beta, epsilon, penalty, loss = (settings[each.name] for each in _ADAM)
    g = penalty * x + g
    v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
    return (1 - loss) * (x - rate * v / (sqrt(h) + epsilon)), v, h


@_optimizer(
    "v and h move towards g and g**2, keeping alpha and beta of themselves. Then x loses\n"
    "rate * v / (sqrt(h) + epsilon), times sqrt(1 - beta**step) / (1 - alpha**step) after step 0.",
    "vh",
    _ADAM,
    norm_coefficient_post=0.125,
)
@makes_one_call
def adam(rate: Any, step: Any, x: Any, g: Any, v: Any, h: Any, **settings: float) -> Any:
    rate, step = _number(rate), _number(step)
    if step > 0:
        rate *= np.sqrt(1 - settings["beta"] ** step) / (1 - settings["alpha"] ** step)
    return _adam(x, g, v, h, rate, **settings)


_MOMENTUM = [
    Attribute("alpha", "float", 0.9, range="[0, inf)"),
    Attribute("beta", "float", 1.0, range="[0, inf)"),
    Attribute("mode", "str", "standard", choices=["standard", "nesterov"]),
    _PENALTY,
]


@_step(2, _MOMENTUM)
def _momentum(x: Expr, g: Expr, v: Expr, rate: Expr, **settings: Any) -> Any:
    alpha, beta, mode, penalty = (settings[each.name] for each in _MOMENTUM)
    g = penalty * x + g
    v = alpha * v + beta * g
    return x - rate * (g + alpha * v if mode == "nesterov" else v), v


@_optimizer(
    "v becomes alpha * v + beta * g, where beta is 1 at step 0. Then x loses rate * v, or with\n"
    "Nesterov's mode rate * (g + alpha * v).",
    "v",
    _MOMENTUM,
    beta=0.5,
    mode="nesterov",
)
@makes_one_call
def momentum(rate: Any, step: Any, x: Any, g: Any, v: Any, **settings: Any) -> Any:
    if step.item() <= 0:
        settings["beta"] = 1
    return _momentum(x, g, v, _number(rate), **settings)
