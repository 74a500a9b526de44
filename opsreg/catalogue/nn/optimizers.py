"""One step of an optimizer, as ONNX defines it: the new x, and then the new state."""

from typing import Any

import numpy as np

from opsreg.catalogue.checks import one_number
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS, INTEGERS
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import constraint, require_broadcast_to
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("optimizers")

_STATE = {"v": "The running average of gradients.", "h": "The running sum or average of squares."}
_EPSILON = Attribute("epsilon", "float", 1e-6, "Added to the square root of h.")
_SQUARES = np.array([[0.5, 2.0, 0.125], [1.0, 0.25, 3.0]])


def _optimizer(name: str, doc: str, state: str, attributes: list[Attribute], **usual: Any) -> None:
    """`state` has a letter for each array of state, and `usual` the attributes of one sample."""

    def fit_x(x: TensorSpec, *others: TensorSpec) -> None:
        for other, spec in zip(["g", *state], others, strict=True):
            require_broadcast_to(other, spec.shape, x.shape)

    arrays = [(2, 3), (2, 3), *(_SQUARES if each == "h" else (2, 3) for each in state)]
    rate = np.array(0.125)
    family.declare(
        name,
        f"{doc}\n\nFirst, norm_coefficient * x is added to g. The results have the dtype of x.",
        inputs=[
            Input("rate", FLOATS, "The learning rate.", host=True),
            Input("step", INTEGERS, "How many steps came before.", host=True),
            "x",
            Input("g", FLOATS, "The gradient."),
            *(Input(each, FLOATS, _STATE[each]) for each in state),
        ],
        outputs=[Output(f"new_{each}") for each in ["x", *state]],
        attributes=[*attributes, Attribute("norm_coefficient", "float", 0.0, "The L2 penalty.")],
        constraints=[
            one_number("rate"),
            one_number("step"),
            constraint("shapes_fit", "g and the state broadcast to x.", ["x", "g", *state], fit_x),
        ],
        infer=lambda x: [TensorSpec(x.shape, x.dtype)] * (1 + len(state)),
        samples=[
            Sample(rate, np.array(0), *arrays),
            Sample(rate, np.array(3), *arrays, norm_coefficient=0.25, **usual),
            Sample(rate, np.array([1, 2]), *arrays, violates="step_valid"),
            Sample(np.ones(2), np.array(0), *arrays, violates="rate_valid"),
            Sample(rate, np.array(0), (3,), *arrays[1:], violates="shapes_fit"),
        ],
    )


_optimizer(
    "adagrad",
    "h gains g**2. Then x loses rate / (1 + step * decay_factor) * g / (sqrt(h) + epsilon).",
    "h",
    [Attribute("decay_factor", "float", 0.0), _EPSILON],
    decay_factor=0.5,
)

_optimizer(
    "adam",
    "v and h move towards g and g**2, keeping alpha and beta of themselves. Then x loses\n"
    "rate * v / (sqrt(h) + epsilon), times sqrt(1 - beta**step) / (1 - alpha**step) after step 0.",
    "vh",
    [
        Attribute("alpha", "float", 0.9),
        Attribute("beta", "float", 0.999),
        _EPSILON,
        Attribute("norm_coefficient_post", "float", 0.0, "The part of x that it loses at the end."),
    ],
    norm_coefficient_post=0.125,
)

_optimizer(
    "momentum",
    "v becomes alpha * v + beta * g, where beta is 1 at step 0. Then x loses rate * v, or with\n"
    "Nesterov's mode rate * (g + alpha * v).",
    "v",
    [
        Attribute("alpha", "float", 0.9),
        Attribute("beta", "float", 1.0),
        Attribute("mode", "str", "standard", choices=["standard", "nesterov"]),
    ],
    beta=0.5,
    mode="nesterov",
)
