"""Recurrent layers over whole sequences, with ONNX's layout of weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.catalogue.checks import INDEX_DTYPES, common_dtype, expect_shape, not_below
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import Mismatch, suggestion
from opsreg.core.opdef import Constraint, Input, Rule, Sample
from opsreg.core.rules import constraint, rank_is
from opsreg.core.spec import Dim, Shape, TensorSpec, element_count
from opsreg.declaring.family import Family

family = Family("recurrent")

ACTIVATIONS = (
    *("sigmoid", "tanh", "relu", "softsign", "softplus"),
    *("leakyrelu", "thresholdedrelu", "elu", "affine", "scaledtanh", "hardsigmoid"),
)

_SHAPES = """
x is (steps, batch, features), y is (steps, directions, batch, hidden), and each state is
(directions, batch, hidden). With batch_first, the batch axis comes first in all of them.
Past the length of a sequence y is 0, and one whose entry in `lengths` is 0 ends in a state of 0.
"""


def _directions(direction: str) -> int:
    return 2 if direction == "bidirectional" else 1


def _state_shape(x: TensorSpec, hidden: Dim, direction: str, batch_first: bool) -> Shape:
    count = _directions(direction)
    return (x.shape[0], count, hidden) if batch_first else (count, x.shape[1], hidden)


def _weights_fit(gates: int) -> Constraint:
    def check(x: TensorSpec, w: TensorSpec, r: TensorSpec, bias: TensorSpec, way: str) -> None:
        count, hidden = _directions(way), r.shape[-1] if r.rank else None
        rows, meaning = element_count((gates, hidden)), f"directions, {gates} * hidden"
        expect_shape("recurrence", r, (count, rows, hidden), f"{meaning}, hidden")
        expect_shape("weights", w, (count, rows, x.shape[2]), f"{meaning}, features")
        expect_shape("bias", bias, (count, element_count((2, rows))), f"{meaning} * 2")

    doc = f"weights, recurrence and bias have {gates} * hidden rows for each direction."
    return constraint(
        "weights_fit", doc, ["x", "weights", "recurrence", "bias", "direction"], check
    )


def states_fit(
    x: TensorSpec, recurrence: TensorSpec, direction: str, batch_first: bool, **others: Any
) -> None:
    """lengths and the initial states have an entry for each sequence."""
    shape = _state_shape(x, recurrence.shape[2], direction, batch_first)
    meaning = "batch, directions, hidden" if batch_first else "directions, batch, hidden"
    for name in ("initial_h", "initial_c"):
        expect_shape(name, others.get(name), shape, meaning)
    expect_shape("lengths", others["lengths"], (x.shape[0 if batch_first else 1],), "batch")


def _activations_valid(each: int) -> Constraint:
    def check(activations: tuple[str, ...], direction: str) -> None:
        if len(activations) not in (each, each * _directions(direction)):
            raise Mismatch("activations", f"{each}, or {each} for each direction", activations)
        for name in activations:
            if name not in ACTIVATIONS:
                actual = f"{name!r}.{suggestion(name, ACTIVATIONS)}".rstrip(".")
                raise Mismatch("activations", f"names among {', '.join(ACTIVATIONS)}", actual)

    doc = f"activations has {each} known names, or {each} for each direction."
    return constraint("activations_valid", doc, ["activations", "direction"], check)


def _results(states: int) -> Rule:
    def infer(
        x: TensorSpec,
        weights: TensorSpec,
        recurrence: TensorSpec,
        direction: str,
        batch_first: bool,
    ) -> list[TensorSpec]:
        state = _state_shape(x, recurrence.shape[2], direction, batch_first)
        history = (*x.shape[:2], *state[1:]) if batch_first else (x.shape[0], *state)
        dtype = common_dtype(x, weights, recurrence)
        return [TensorSpec(history, dtype), *[TensorSpec(state, dtype)] * states]

    return Rule(infer)


def _samples(gates: int, activations: int, absent: int) -> list[Sample]:
    """The calls that suit every layer. `absent` counts its inputs after initial_h."""

    def sample(x: Shape, count: int, *optional: Any, **attributes: Any) -> Sample:
        weights = (count, 2 * gates, 3), (count, 2 * gates, 2)
        return Sample(x, *weights, *optional, *[None] * (3 + absent - len(optional)), **attributes)

    x, bias, lengths = (4, 3, 3), (2, 4 * gates), np.array([4, 0, 2])
    return [
        sample(x, 1),
        sample(x, 2, bias, lengths, (2, 3, 2), direction="bidirectional", clip=1.5),
        sample((2, 3, 3), 1, None, None, (2, 1, 2), direction="reverse", batch_first=True),
        sample(x, 1, activations=["hardsigmoid", "softsign", "elu"][:activations], alphas=[0.25]),
        sample((4, 3), 1, violates="x_rank"),
        sample(x, 2, violates="weights_fit"),
        sample(x, 1, None, lengths[:2], violates="states_fit"),
        sample(x, 1, activations=["tan"] * activations, violates="activations_valid"),
        sample(x, 1, clip=-1, violates="clip_valid"),
    ]


def _declare_layer(
    name: str,
    doc: str,
    *,
    gates: int,
    activations: Sequence[str],
    inputs: Sequence[Input] = (),
    states: Sequence[str] = ("h",),
    attributes: Sequence[Attribute] = (),
    constraints: Sequence[Any] = (),
    samples: Sequence[Sample] = (),
) -> None:
    family.declare(
        name,
        f"{doc}\n{_SHAPES}",
        inputs=[
            "x",
            Input("weights", doc="W, of shape (directions, gates * hidden, features)."),
            Input("recurrence", doc="R, of shape (directions, gates * hidden, hidden)."),
            Input("bias", FLOATS, "For each direction, that of W, then that of R.", optional=True),
            Input("lengths", INDEX_DTYPES, "The steps in each sequence.", optional=True),
            Input("initial_h", optional=True),
            *inputs,
        ],
        outputs=["y", *states],
        attributes=[
            Attribute(
                "direction", "str", "forward", choices=["forward", "reverse", "bidirectional"]
            ),
            Attribute("batch_first", "bool", False),
            Attribute("activations", "strs", activations, "For both directions, or for each."),
            Attribute("alphas", "floats", (), "Taken in turn by activations that have an alpha."),
            Attribute("betas", "floats", (), "Taken in turn by activations that have a beta."),
            Attribute("clip", "float", None, "Bounds what goes into each gate's activation."),
            *attributes,
        ],
        constraints=[
            rank_is("x", 3),
            _weights_fit(gates),
            states_fit,
            _activations_valid(len(activations)),
            not_below("clip", 0),
            *constraints,
        ],
        infer=_results(len(states)),
        gradient=True,
        differentiable=["y", *states],
        samples=[*_samples(gates, len(activations), len(inputs)), *samples],
    )


_declare_layer(
    "rnn",
    "An Elman layer: h = f(W x + R h + bias) at each step. y holds every h.",
    gates=1,
    activations=["tanh"],
)

_declare_layer(
    "gru",
    "A layer of gated recurrent units, with gates in the order update, reset, candidate.\n\n"
    "The activations are those of the gates and of the candidate. y holds every h.",
    gates=3,
    activations=["sigmoid", "tanh"],
    attributes=[
        Attribute("linear_before_reset", "bool", False, "Reset R h + bias, as PyTorch does, not h.")
    ],
    samples=[
        Sample((3, 2, 3), (1, 6, 3), (1, 6, 2), (1, 12), None, None, linear_before_reset=True)
    ],
)


def peepholes_fit(recurrence: TensorSpec, peepholes: TensorSpec | None) -> None:
    """peepholes has 3 * hidden entries for each direction."""
    shape = (recurrence.shape[0], element_count((3, recurrence.shape[2])))
    expect_shape("peepholes", peepholes, shape, "directions, 3 * hidden")


_LSTM = (3, 2, 3), (1, 8, 3), (1, 8, 2), None, None, None

_declare_layer(
    "lstm",
    "A long short-term memory layer, with gates in the order input, output, forget, cell.\n\n"
    "The activations are those of the gates, the cell's input and its output. y holds every h.",
    gates=4,
    activations=["sigmoid", "tanh", "tanh"],
    inputs=[
        Input("initial_c", optional=True),
        Input("peepholes", doc="For the input, output and forget gates.", optional=True),
    ],
    states=["h", "c"],
    attributes=[Attribute("input_forget", "bool", False, "The forget gate is 1 - the input gate.")],
    constraints=[peepholes_fit],
    samples=[
        Sample(*_LSTM, (1, 2, 2), (1, 6)),
        Sample(*_LSTM, None, None, input_forget=True),
        Sample(*_LSTM, None, (1, 8), violates="peepholes_fit"),
    ],
)
