"""LSTM cells and layers. N is the batch, T time, I the input size and U the units."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, filled, positions, rounded_once
from opsreg.catalogue.nn.recurrent_cells import LstmStep, blocks, clipped, lstm_step
from opsreg.core.dtypes import FLOATS, INT64
from opsreg.core.opdef import Rule, Sample
from opsreg.nd4j.arguments import expect, in_slots
from opsreg.nd4j.checks import over_time
from opsreg.nd4j.declaring import Function, form, own_refusals, vjp
from opsreg.nd4j.kinds import Float, Floats, Index, Real, Scalar

_CELL: Any = {
    "inputs": {"weights recurrence peepholes projection bias": Float},
    "defaults": {"use_peepholes project": False, "cell_clip projection_clip forget_bias": 0.0},
    "outputs": "new_h new_c",
}


def _cell_shapes(time: str, project: bool) -> dict[str, str]:
    outputs = "projected" if project else "units"
    return {
        "x": f"{time} batch inputs",
        "h": f"batch {outputs}",
        "c": "batch units",
        "weights": "inputs 4*units",
        "recurrence": f"{outputs} 4*units",
        "peepholes": "3*units",
        "projection": f"units {outputs}",
        "bias": "4*units",
        "new_h": f"{time} batch {outputs}",
        "new_c": f"{time} batch units",
    }


@form(shapes=partial(_cell_shapes, ""), **_CELL)
@rounded_once
def lstmCell(x: Float, h: Float, c: Float, *parameters: Any, **given: Any) -> Any:
    """`lstm_cell`, with h then projected and clipped if asked."""
    weights, recurrence, peepholes, projection, bias = parameters
    peepholes = peepholes if given["use_peepholes"] else None
    options = {"forget_bias": given["forget_bias"], "cell_clip": max(0, given["cell_clip"])}
    h, c = ops.lstm_cell(x, h, c, weights, recurrence, bias, peepholes, **options)
    return clipped(h @ projection, given["projection_clip"]) if given["project"] else h, c


@form(shapes=partial(_cell_shapes, "time"), **_CELL)
@rounded_once
def lstm(x: Float, h: Float, c: Float, *parameters: Any, **given: Any) -> Any:
    """`lstmCell` over x of shape (T, N, I). It gives every step's h and c."""

    def step(state: Any, row: Any) -> Any:
        state = lstmCell(row, *state, *parameters, **given)
        return state, state

    return over_time(step, (h, c), x)[1]


_PEEPHOLES = "input_peephole forget_peephole output_peephole"
_BLOCK: Any = {
    "inputs": {f"weights {_PEEPHOLES} bias": Float},
    "defaults": {"use_peepholes": False, "forget_bias cell_clip": 0.0},
    "outputs": "input_gate new_c forget_gate output_gate candidate squashed_c new_h",
}
_BLOCK_INPUTS = (2, 3), (2, 3), (7, 12), (3,), (3,), (3,), (12,)


def _block_shapes(use_peepholes: bool, layout: int | None = None) -> dict[str, str]:
    sequences = "time batch {}", "batch {} time", "batch time {}"
    axes = "batch {}" if layout is None else sequences[layout]
    return {
        "x": axes.format("inputs"),
        "c h": "batch units",
        "weights": "inputs+units 4*units",
        **({_PEEPHOLES: "units"} if use_peepholes else {}),
        "bias": "4*units",
        _BLOCK["outputs"]: axes.format("units"),
    }


@form(shapes=Rule(_block_shapes, ("use_peepholes",)), **_BLOCK)
@rounded_once
def lstmBlockCell(x: Float, c: Float, h: Float, *parameters: Any, **given: Any) -> Any:
    """A step with weights (I + U, 4U), whose blocks are input, candidate, forget and output."""
    weights, *peepholes, bias = parameters
    i, z, f, o = blocks(ops.concat(x, h, axis=1) @ weights + bias, 4)
    holes = peepholes if given["use_peepholes"] else None
    return tuple(lstm_step((i, f, z, o), c, holes, given["forget_bias"], given["cell_clip"]))


@form(
    Sample(np.array(3), (3, 2, 4), *_BLOCK_INPUTS),
    i="use_peepholes layout",
    choices={"layout": range(3)},
    shapes=_block_shapes,
    **_BLOCK,
)
@rounded_once
def lstmBlock(
    length: Scalar, x: Float, c: Float, h: Float, *parameters: Any, layout: int = 0, **given: Any
) -> Any:
    """`lstmBlockCell` for every step, in layout 0 TNI, 1 NIT or 2 NTI. The length is unused."""

    def step(state: Any, row: Any) -> Any:
        found = LstmStep(*lstmBlockCell(row, *state, *parameters, **given))
        return (found.c, found.h), tuple(found)

    return over_time(step, (c, h), x, axis=(0, 2, 1)[layout])[1]


_ACTIVATIONS: list[tuple[str, int, Function]] = [
    ("tanh", 0, ops.tanh),
    ("relu", 0, ops.relu),
    ("sigmoid", 0, ops.sigmoid),
    ("affine", 2, lambda x, alpha, beta: alpha * x + beta),
    ("leakyrelu", 1, lambda x, alpha: ops.lrelu(x, alpha=alpha)),
    ("thresholdedrelu", 1, lambda x, alpha: ops.thresholdedrelu(x, theta=alpha)),
    ("scaledtanh", 2, lambda x, alpha, beta: alpha * ops.tanh(beta * x)),
    ("hardsigmoid", 0, ops.hardsigmoid),
    ("elu", 1, lambda x, alpha: ops.elu(x, alpha=alpha)),
    ("softsign", 0, ops.softsign),
    ("softplus", 0, ops.softplus),
]
"""By code: the name that `lstm` knows, how many constants it takes, and the function."""
_ROLES = {"gate_activation": 2, "cell_activation": 0, "output_activation": 0}


def _activations(given: dict[str, Any]) -> Iterator[tuple[str, Floats, Function]]:
    constants = given["constants"]
    for role in _ROLES:
        name, count, function = _ACTIVATIONS[given[role]]
        own, constants = constants[:count], constants[count:]
        expect(len(own) == count, "constants", f"{count} more for {name}", given["constants"])
        yield name, own, lambda x, function=function, own=own: function(x, *own)


def _layer_step(x: Any, h: Any, c: Any, parameters: Sequence[Any], given: dict[str, Any]) -> Any:
    weights, recurrence, bias, peepholes = parameters
    sums = x @ weights + h @ recurrence
    sums = blocks(sums if bias is None else sums + bias, 4)
    holes = None if peepholes is None else blocks(peepholes, 3)
    functions = [function for *_, function in _activations(given)]
    step = lstm_step(sums, c, holes, 0, given["cell_clip"], functions)
    return step.h, step.c


def _options(flags: Sequence[str], **own: int) -> Any:
    return {
        "b": " ".join(flags),
        "defaults": {**own, **_ROLES, "cell_clip": 0.0, "constants": (), " ".join(flags): False},
        "ranges": {"cell_clip": "[0, inf]"},
        "choices": {"layout": range(4), "direction": range(5)}
        | dict.fromkeys(_ROLES, range(len(_ACTIVATIONS))),
    }


def _slot_shapes(slots: Sequence[tuple[bool, Any]], ways: str = "") -> dict[str, Any]:
    """For the weights, and for the others: each slot has its flag and its pattern."""
    present = [pattern for is_given, pattern in slots if is_given]
    weights = {"weights": f"{ways} inputs 4*units", "recurrence": f"{ways} units 4*units"}
    return weights | {f"others[{at}]": pattern for at, pattern in enumerate(present)}


def _step_shapes(has_bias: bool, has_peepholes: bool, x_rank: int) -> Any:
    batch = "" if x_rank == 1 else "batch"
    state = f"{batch} units"
    slots = [(has_bias, "4*units"), (True, state), (True, state), (has_peepholes, "3*units")]
    return {"x": f"{batch} inputs", **_slot_shapes(slots), "new_h new_c": state}


_STEP = _options(["has_bias", "has_peepholes"])
_STEP_SAMPLE = (2, 4), (4, 12), (3, 12), (12,), (2, 3), (2, 3)


@form(Sample(*_STEP_SAMPLE, has_bias=True), outputs="new_h new_c", shapes=_step_shapes, **_STEP)
@rounded_once
def lstmLayerCell(x: Float, weights: Float, recurrence: Float, *others: Float, **given: Any) -> Any:
    """One step of `lstmLayer`. The others are any bias, h, c and any peepholes."""
    is_given = given["has_bias"], True, True, given["has_peepholes"]
    bias, h, c, peepholes = in_slots(others, is_given)
    return _layer_step(x, h, c, (weights, recurrence, bias, peepholes), given)


@form(
    Sample(*_STEP_SAMPLE, (2, 3), has_bias=True),
    outputs="dx dweights drecurrence *dothers",
    shapes=lstmLayerCell,
    dtype_of={"dothers": FLOATS},
    **_STEP,
)
@own_refusals(g="others")
def lstmLayerCellBp(
    x: Float, weights: Float, recurrence: Float, *others: Float, **given: Any
) -> Any:
    """The gradient of `lstmLayerCell`. The last input is the upstream gradient of h."""
    *inputs, g = in_slots(others, [True] * (3 + given["has_bias"] + given["has_peepholes"]))
    return vjp(lstmLayerCell)(x, weights, recurrence, *inputs, g, ops.zeros_like(g), **given)


def _compiled_run(x: Any, lengths: Any, h: Any, c: Any, parameters: Any, given: Any) -> Any:
    """Through the built-in `lstm`, whose blocks are input, output, forget and candidate."""

    def reordered(each: Any, order: Sequence[int] = (0, 3, 1, 2)) -> Any:
        parts = blocks(each, len(order))
        return ops.concat(*(parts[k] for k in order), axis=-1).T[None]

    weights, recurrence, bias, peepholes = parameters
    if bias is not None:
        bias = reordered(bias)
        bias = ops.concat(bias, ops.zeros_like(bias), axis=1)
    peepholes = None if peepholes is None else reordered(peepholes, (0, 2, 1))
    matrices = reordered(weights), reordered(recurrence)
    inputs = x, *matrices, bias, lengths, h[None], c[None], peepholes
    activations = list(_activations(given))
    constants = [(0.2, 0.5) if name == "hardsigmoid" else own for name, own, _ in activations]
    y, h, c = ops.lstm(
        *inputs,
        activations=[name for name, *_ in activations],
        alphas=[own[0] for own in constants if own],
        betas=[own[1] for own in constants if len(own) > 1],
    )
    return y[:, 0], h[0], c[0]


def _stepwise_run(x: Any, lengths: Any, h: Any, c: Any, parameters: Any, given: Any) -> Any:
    """Step by step, because the built-in `lstm` cannot clip c."""
    is_live = (positions(x, x.shape[0])[:, None] < lengths)[..., None]

    def step(state: Any, inputs: Any) -> Any:
        row, live = inputs
        h, c = _layer_step(row, state[0], state[1], parameters, given)
        return (ops.select(live, h, state[0]), ops.select(live, c, state[1])), h

    last, ys = over_time(step, (h, c), (x, is_live))
    return ops.select(is_live, ys, 0), *(ops.select(is_live[0], state, 0) for state in last)


_INPUT_FLAGS = [f"has_{name}" for name in ("bias", "lengths", "h", "c", "peepholes")]
_OUTPUT_FLAGS = [f"gives_{name}" for name in ("sequence", "h", "c")]
_LAYER = _options(_INPUT_FLAGS + _OUTPUT_FLAGS, layout=0, direction=0)
_TIME_FIRST = ((0, 1, 2), (1, 0, 2), (2, 0, 1), (0, 1, 2))


@form(
    name="lstmLayer",
    listed=False,
    inputs={"bias?": Float, "lengths?": Index, "h? c? peepholes?": Float},
    outputs="sequence last_h last_c",
    **_LAYER,
)
@rounded_once
def _whole_layer(x: Float, weights: Float, recurrence: Float, *others: Any, **given: Any) -> Any:
    bias, lengths, h, c, peepholes = others
    direction, perm = given["direction"], _TIME_FIRST[given["layout"]]
    x = ops.transpose(x, perm=perm)
    steps, batch, _ = x.shape
    lengths = filled(x, [batch], steps, INT64) if lengths is None else lengths
    valid, expected = (lengths >= 0) & (lengths <= steps), f"lengths of 0 to {steps} steps"
    lengths = ops.ensure(lengths, valid, argument="others", expected=expected)
    blank = filled(x, (*weights.shape[:-2], batch, recurrence.shape[-2]), 0)
    h, c = (blank if state is None else state for state in (h, c))
    own = [h, c, weights, recurrence, bias, peepholes]
    run = _stepwise_run if given["cell_clip"] > 0 else _compiled_run

    def one_way(arrays: Sequence[Any], turned: Function = lambda each: each) -> Any:
        y, h, c = run(turned(x), lengths, arrays[0], arrays[1], arrays[2:], given)
        return turned(y), h, c

    if direction < 2:
        y, h, c = one_way(own, lambda each: each[::-1]) if direction else one_way(own)
    else:
        ahead, back = ([each if each is None else each[way] for each in own] for way in range(2))
        both = one_way(ahead), one_way(back, lambda each: ops.reverse_sequence(each, lengths))
        ys, hs, cs = zip(*both, strict=True)
        h, c = ops.stack(*hs), ops.stack(*cs)
        if direction == 4:
            return ops.stack(*ys, axis=1), h, c
        y = ys[0] + ys[1] if direction == 2 else ops.concat(*ys, axis=2)
    return ops.transpose(y, perm=np.argsort(perm).tolist()), h, c


def _layer_inputs(others: Sequence[Any], like: Any, given: dict[str, Any]) -> list[Any]:
    gives_some = any(given[flag] for flag in _OUTPUT_FLAGS)
    expect(gives_some, "gives_sequence", "this, gives_h or gives_c to be true", "none")
    arrays = in_slots(others, [given[flag] for flag in _INPUT_FLAGS])
    dtypes = (INT64 if flag == "has_lengths" else like.dtype for flag in _INPUT_FLAGS)
    return [x if x is None else as_dtype_of(x, to) for x, to in zip(arrays, dtypes, strict=True)]


def _layer_shapes(layout: int, direction: int, **flags: bool) -> dict[str, Any]:
    """With the flags of the outputs among these, it is the gradient's, whose others go on."""
    axes = ("time batch {}", "batch time {}", "batch {} time", "time batch {}")[layout]
    ways = "2" if direction > 1 else ""
    state, units = f"{ways} batch units", "2*units" if direction == 3 else "units"
    sequence = "time 2 batch units" if direction == 4 else axes.format(units)
    patterns = f"{ways} 4*units", "batch", state, state, f"{ways} 3*units", sequence, state, state
    slots = list(zip(flags.values(), patterns, strict=False))
    return {"x": axes.format("inputs"), **_slot_shapes(slots, ways)}


_LAYER_SAMPLE = (3, 2, 4), (4, 8), (2, 8), (8,)
_ASKED: Any = {"has_bias": True, "gives_sequence": True}


@form(
    Sample(*_LAYER_SAMPLE, **_ASKED),
    Sample(*_LAYER_SAMPLE, cell_clip=0.5, direction=1, **_ASKED),
    outputs="*asked!",
    shapes=Rule(_layer_shapes, (*_INPUT_FLAGS, "layout", "direction")),
    gives="x weights recurrence",
    **_LAYER,
)
def lstmLayer(
    x: Float, weights: Float, recurrence: Float, *maybe_others: Real, **given: Any
) -> Any:
    """An LSTM. The flags say which inputs follow, and which of the sequence, h and c it gives.

    The layouts are 0 TNI, 1 NTI, 2 NIT and 3 TNI. The directions are 0 forward, 1 backward, and
    both: 2 summed, 3 joined, 4 on axis 1. The activations are 0 tanh, 1 relu, 2 sigmoid, 3 affine,
    4 leaky, 5 thresholded, 6 scaled tanh, 7 hard sigmoid, 8 elu, 9 softsign and 10 softplus.
    """
    outputs = _whole_layer(x, weights, recurrence, *_layer_inputs(maybe_others, x, given), **given)
    return tuple(y for y, flag in zip(outputs, _OUTPUT_FLAGS, strict=True) if given[flag])


@form(
    Sample(*_LAYER_SAMPLE, (3, 2, 2), **_ASKED),
    outputs="dx dweights drecurrence *dothers?",
    shapes=Rule(_layer_shapes, (*_INPUT_FLAGS, *_OUTPUT_FLAGS, "layout", "direction")),
    dtype_of={"dothers": "x"},
    **_LAYER,
)
def lstmLayer_bp(x: Float, weights: Float, recurrence: Float, *others: Real, **given: Any) -> Any:
    """The gradient of `lstmLayer`, from one for each output asked for. That of lengths is 0."""
    inputs = [x, weights, recurrence, *_layer_inputs(others, x, given)]
    count = sum(given[flag] for flag in _INPUT_FLAGS)
    upstream = in_slots(others[count:], [given[flag] for flag in _OUTPUT_FLAGS])
    gs = [
        filled(y, y.shape, 0) if g is None else as_dtype_of(g, y.dtype)
        for g, y in zip(upstream, _whole_layer(*inputs, **given), strict=True)
    ]
    found = iter(vjp(_whole_layer)(*inputs, *gs, **given))
    present = [each for each in inputs if each is not None]
    return tuple(next(found) if a.dtype in FLOATS else filled(x, a.shape, 0) for a in present)
