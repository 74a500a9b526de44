"""One step of a recurrent layer. x is (batch, features), and each state is (batch, units)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opsreg import ops
from opsreg.catalogue.composing import Tensor, rounded_once
from opsreg.declaring import Attribute, Family, Input, Sample

family = Family("recurrent_cells")


def blocks(x: Tensor, count: int) -> Sequence[Tensor]:
    """x in equal parts along its last axis."""
    parts: Sequence[Tensor] = ops.split(x, parts=count, axis=-1)
    return parts


def clipped(x: Tensor, limit: float) -> Tensor:
    """A limit of 0 is none."""
    return ops.clip(x, -limit, limit) if limit > 0 else x


class LstmStep(NamedTuple):
    input_gate: Tensor
    c: Tensor
    forget_gate: Tensor
    output_gate: Tensor
    candidate: Tensor
    squashed_c: Tensor
    h: Tensor


def lstm_step(
    sums: Sequence[Tensor],
    c: Tensor,
    peepholes: Sequence[Tensor] | None,
    forget_bias: float,
    cell_clip: float,
    activations: Sequence[Callable[[Tensor], Tensor]] | None = None,
) -> LstmStep:
    """From the sums for input, forget, candidate and output. The peepholes skip the candidate."""
    gate, squash_in, squash_out = activations or (ops.sigmoid, ops.tanh, ops.tanh)
    i, f, z, o = sums
    if peepholes is not None:
        i, f = i + c * peepholes[0], f + c * peepholes[1]
    i, f, z = gate(i), gate(f + forget_bias if forget_bias else f), squash_in(z)
    c = clipped(f * c + i * z, cell_clip)
    o, squashed = gate(o if peepholes is None else o + c * peepholes[2]), squash_out(c)
    return LstmStep(i, c, f, o, z, squashed, o * squashed)


_LSTM: Any = (2, 3), (2, 5), (2, 4), (3, 16), (5, 16)


@family.define(
    inputs=[
        Input("bias", optional=True),
        Input("peepholes", doc="For the input, forget and output gates.", optional=True),
    ],
    outputs=["new_h", "new_c"],
    attributes=[
        Attribute("cell_clip", "float", 0.0, "Bounds the new c, unless it is 0.", range="[0, inf]")
    ],
    shapes={
        "x": "batch features",
        "h": "batch projected",
        "c": "batch units",
        "weights": "features 4*units",
        "recurrence": "projected 4*units",
        "bias": "4*units",
        "peepholes": "3*units",
        "new_h": "batch units",
        "new_c": "batch units",
    },
    samples=[Sample(*_LSTM), Sample(*_LSTM, (16,), (12,), forget_bias=1, cell_clip=0.5)],
)
@rounded_once
def lstm_cell(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor,
    peepholes: Tensor,
    *,
    forget_bias: float = 0.0,
    cell_clip: float,
) -> Tensor:
    """An LSTM's step. The weights' blocks are input, forget, candidate and output."""
    sums = x @ weights + h @ recurrence
    sums = blocks(sums if bias is None else sums + bias, 4)
    step = lstm_step(
        sums, c, None if peepholes is None else blocks(peepholes, 3), forget_bias, cell_clip
    )
    return step.h, step.c


def gru_step(h: Tensor, sums: Tensor, recurrence: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The reset and update gates, the candidate and the new h, from the sums over x."""
    both = 2 * h.shape[1]
    reset, update = blocks(ops.sigmoid(sums[:, :both] + h @ recurrence[:, :both]), 2)
    candidate = ops.tanh(sums[:, both:] + (reset * h) @ recurrence[:, both:])
    return reset, update, candidate, update * h + (1 - update) * candidate


@family.define(
    outputs=["new_h"],
    shapes={
        "x": "batch features",
        "h": "batch units",
        "weights": "features 3*units",
        "recurrence": "units 3*units",
        "bias": "3*units",
        "new_h": "batch units",
    },
    samples=[Sample((2, 3), (2, 4), (3, 12), (4, 12), (12,))],
)
@rounded_once
def gru_cell(
    x: Tensor, h: Tensor, weights: Tensor, recurrence: Tensor, bias: Tensor = None
) -> Tensor:
    """A GRU's step. The blocks are reset, update and candidate. h is reset before its product."""
    return gru_step(h, x @ weights if bias is None else x @ weights + bias, recurrence)[3]


@family.define(
    outputs=["h", "new_c"],
    shapes={
        **dict.fromkeys(["x", "c", "h", "new_c"], "batch units"),
        "weights": "units 3*units",
        "bias": "2*units",
    },
    samples=[Sample((2, 3), (2, 3), (3, 9), (6,))],
)
@rounded_once
def sru_cell(x: Tensor, c: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """A simple recurrent unit's step. The blocks are candidate, forget and reset."""
    candidate, *gates = blocks(x @ weights, 3)
    forget, reset = (ops.sigmoid(a + b) for a, b in zip(gates, blocks(bias, 2), strict=True))
    c = forget * c + (1 - forget) * candidate
    return reset * ops.tanh(c) + (1 - reset) * x, c
