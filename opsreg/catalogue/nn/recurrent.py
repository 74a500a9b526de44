"""Recurrent layers over whole sequences, with ONNX's layout of weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opsreg.catalogue.checks import INDEX_DTYPES
from opsreg.catalogue.nn.recurrent_steps import ACTIVATIONS, layer
from opsreg.core.dtypes import FLOATS, compute_dtype
from opsreg.core.errors import suggestion
from opsreg.core.opdef import Constraint, OpDef, Output, Rule
from opsreg.core.registry import add_ops
from opsreg.core.rules import constraint
from opsreg.core.spec import Shape, TensorSpec
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample

family = Family("recurrent")

TAPE_BLOCKS = {"rnn": (1, 1), "gru": (4, 1), "lstm": (4, 2)}
"""How many sums and states, each of the hidden size, a gradient needs of each step."""
LARGEST_TAPE = 2**26
"""In elements. A longer tape is left empty, and the gradient runs the layer again in segments."""
_SHAPES = """
x is (steps, batch, features), y is (steps, directions, batch, hidden), and each state is
(directions, batch, hidden). With batch_first, the batch axis comes first in all of them.
Past the length of a sequence y is 0, and one whose entry in `lengths` is 0 ends in a state of 0.
"""


def _directions(direction: str) -> int:
    return 2 if direction == "bidirectional" else 1


def _patterns(gates: int, has_cell: bool, direction: str, batch_first: bool) -> dict[str, str]:
    ways, rows = f"directions={_directions(direction)}", f"{gates}*hidden"
    state = f"batch {ways} hidden" if batch_first else f"{ways} batch hidden"
    cell = {"initial_c": state, "peepholes": f"{ways} 3*hidden", "c": state}
    return {
        "x": "batch steps features" if batch_first else "steps batch features",
        "weights": f"{ways} {rows} features",
        "recurrence": f"{ways} {rows} hidden",
        "bias": f"{ways} 2*{rows}",
        "lengths": "batch",
        "initial_h": state,
        "y": f"batch steps {ways} hidden" if batch_first else f"steps {state}",
        "h": state,
        **(cell if has_cell else {}),
    }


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
        sample(x, 1, activations=["tan"] * activations, violates="activations_valid"),
    ]


def tape_size(op: str, steps: int, batch: int, hidden: int) -> int:
    """For one direction."""
    sums, states = TAPE_BLOCKS[op]
    return (steps * sums + (steps + 1) * states) * batch * hidden


def kept_tape_size(op: str, steps: int, batch: int, hidden: int) -> int:
    size = tape_size(op, steps, batch, hidden)
    return size if steps > 0 and size <= LARGEST_TAPE else 0


def _declare_taped(op: OpDef) -> None:
    """`_NAME` also gives a tape of its gates and states, from which `_NAME_bp` goes back."""

    def infer(**arguments: Any) -> list[TensorSpec]:
        y, *states = op.infer(arguments)
        steps, batch = arguments["x"].shape[:2][:: -1 if arguments["batch_first"] else 1]
        directions, _, hidden = arguments["recurrence"].shape
        is_known = arguments["x"].size is not None and arguments["recurrence"].size is not None
        size = kept_tape_size(op.name, steps, batch, hidden) if is_known else None
        return [y, *states, TensorSpec((directions, size), compute_dtype(y.dtype))]

    def internal(public: OpDef, **changes: Any) -> OpDef:
        unused: Any = dict.fromkeys(["definition", "gradient", "gradient_of", "shapes"])
        return attrs.evolve(public, name=f"_{public.name}", samples=(), **unused, **changes)

    gradient, count = op.declared_with[f"{op.name}_bp"], len(op.inputs)
    forward = internal(op, outputs=(*op.outputs, Output("tape")), infer=Rule(infer))
    backward = internal(gradient, inputs=(*op.inputs, Input("tape"), *gradient.inputs[count:]))
    add_ops(op.home, forward, backward)


def _declare_layer(
    name: str,
    doc: str,
    *,
    gates: int,
    activations: Sequence[str],
    inputs: Sequence[Input] = (),
    states: Sequence[str] = ("h",),
    attributes: Sequence[Attribute] = (),
    samples: Sequence[Sample] = (),
) -> None:
    op = family.declare(
        name,
        f"{doc}\n{_SHAPES}",
        inputs=[
            "x",
            Input("weights", doc="W, with a block of rows for each gate."),
            Input("recurrence", doc="R, likewise."),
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
        ranges={"clip": "[0, inf]"},
        shapes=lambda direction, batch_first: _patterns(
            gates, "c" in states, direction, batch_first
        ),
        dtype_of=dict.fromkeys(["y", *states], "x weights recurrence"),
        constraints=[_activations_valid(len(activations))],
        definition=partial(layer, name),
        gradient=True,
        differentiable=["y", *states],
        samples=[*_samples(gates, len(activations), len(inputs)), *samples],
    )
    _declare_taped(op)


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
    samples=[Sample(*_LSTM, (1, 2, 2), (1, 6)), Sample(*_LSTM, None, None, input_forget=True)],
)
