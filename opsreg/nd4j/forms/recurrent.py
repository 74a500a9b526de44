"""GRUs, plain RNNs and simple recurrent units. N is the batch, T time, I inputs and U units."""

from collections.abc import Sequence
from typing import Any

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, flat, in_one_dtype, move_axis, rounded_once
from opsreg.catalogue.nn.recurrent_cells import blocks, gru_step
from opsreg.core.dtypes import INT64
from opsreg.core.opdef import Rule, Sample
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import expect, vector
from opsreg.nd4j.checks import over_time
from opsreg.nd4j.declaring import form, respell
from opsreg.nd4j.kinds import Float, Real

respell(__name__, "sru_cell", "sruCell")


@form(
    name="gruCell",
    outputs="reset update candidate new_h",
    shapes={
        "x": "batch inputs",
        "gate_weights": "inputs+units 2*units",
        "candidate_weights": "inputs+units units",
        "gate_bias": "2*units",
        "candidate_bias": "units",
        "h reset update candidate new_h": "batch units",
    },
)
@rounded_once
def _gru_cell(
    x: Float,
    h: Float,
    gate_weights: Float,
    candidate_weights: Float,
    gate_bias: Float,
    candidate_bias: Float,
) -> Any:
    """`gru_cell` with its gates. The weights have the rows for x and then those for h."""
    weights = ops.concat(gate_weights, candidate_weights, axis=1)
    bias = ops.concat(gate_bias, candidate_bias)
    return gru_step(h, x @ weights[: x.shape[1]] + bias, weights[x.shape[1] :])


@form(
    shapes={
        "x": "time batch inputs",
        "h": "batch units",
        "weights": "inputs 3*units",
        "recurrence": "units 3*units",
        "bias": "3*units",
        "y": "time batch units",
    },
    gives="x weights recurrence",
)
def gru(x: Float, h: Float, weights: Float, recurrence: Float, bias: Float) -> Any:
    """`gru_cell` over x of shape (T, N, I). It gives every step's h."""

    def update_first(each: Any) -> Any:
        reset, update, candidate = blocks(each, 3)
        return ops.concat(update, reset, candidate, axis=-1).T[None]

    bias = update_first(bias)
    biases = ops.concat(bias, ops.zeros_like(bias), axis=1)
    y, _ = ops.gru(x, update_first(weights), update_first(recurrence), biases, None, h[None])
    return y[:, 0]


def _rnn(x: Any, parameters: Sequence[Any], h: Any, lengths: Any, direction: str) -> Any:
    weights, recurrence, bias = parameters
    h = None if h is None else as_dtype_of(h, x.dtype)[None]
    if lengths is not None:
        valid = lengths >= 0
        lengths = ops.ensure(lengths, valid, argument="others", expected="lengths of 0 or more")
        lengths = ops.minimum(as_dtype_of(lengths, INT64), len(x))
    stacked = weights.T[None], recurrence.T[None], bias[None]
    y, last = ops.rnn(x, *stacked, lengths, h, direction=direction)
    if lengths is not None and h is not None:  # the built-in op ends an empty sequence in 0
        last = ops.select(lengths[:, None] == 0, h, last)
    return y[:, 0], last[0]


def _states_and_lengths(others: Sequence[Any], count: int) -> tuple[Sequence[Any], Any]:
    """The initial states are matrices, and the lengths are not."""
    states = count if others and others[0].ndim == 2 else 0
    expected = f"{count} states or none, and then lengths or none"
    expect(len(others) in (states, states + 1), "others", expected, f"{len(others)} arrays")
    return others[:states] or [None] * count, others[states] if len(others) > states else None


_AHEAD, _BACK = "", "backward_"
"""The ways, by what the names of their parameters start with."""


def _declare_rnn(name: str, doc: str, sequences: dict[str, list[str]], **options: Any) -> None:
    """`sequences` has the ways that each such output joins. Each way's last h follows them."""
    ways = [way for joined in sequences.values() for way in joined]
    lasts = {"forward_h": [_AHEAD], "backward_h": [_BACK]} if _BACK in ways else {"last_h": ways}
    outputs = sequences | lasts

    def shapes(others_rank: int | None, time_first: bool = True) -> dict[str, str]:
        steps = "time batch" if time_first else "batch time"
        found = {"x": f"{steps} inputs"}
        for way in ways:
            found[f"{way}weights"] = f"inputs {way}units"
            found[f"{way}recurrence"] = f"{way}units {way}units"
            found[f"{way}bias"] = f"2*{way}units"
        for y, joined in outputs.items():
            units = "+".join(f"{way}units" for way in joined)
            found[y] = f"{'batch' if y in lasts else steps} {units}"
        states = [f"batch {way}units" for way in ways if others_rank != 1]
        return found | {f"others[{at}]": each for at, each in enumerate([*states, "batch"])}

    def matrices(joined: list[str]) -> str:
        return " ".join(f"{way}weights {way}recurrence" for way in joined)

    @form(
        Sample((3, 2, 5), *[(5, 4), (4, 4), (8,)] * len(ways)),
        name=name,
        doc=doc,
        inputs={f"{w}weights {w}recurrence {w}bias": Float for w in ways} | {"*others?": Real},
        outputs=" ".join(outputs),
        shapes=Rule(shapes, ("others_rank", *options.get("defaults", ()))),
        dtype_of={y: f"x {matrices(joined)}" for y, joined in outputs.items()},
        **options,
    )
    def rnn(x: Float, *arrays: Any, **given: bool) -> Any:
        time = int(not given.get("time_first", True))
        states, lengths = _states_and_lengths(arrays[3 * len(ways) :], len(ways))
        x, ys, hs = move_axis(x, time, 0), {}, {}
        for at, way in enumerate(ways):
            direction = "reverse" if way == _BACK else "forward"
            ys[way], hs[way] = _rnn(x, arrays[3 * at :][:3], states[at], lengths, direction)
        parts = (in_one_dtype([ys[way] for way in joined]) for joined in sequences.values())
        whole = (ops.concat(*each, axis=2) if len(each) > 1 else each[0] for each in parts)
        return *(move_axis(y, 0, time) for y in whole), *hs.values()


_ONE_WAY = "An RNN of tanh, whose bias (2U) has two halves to add. x is {}."
_ONE_WAY += " A first h and lengths may follow."
_BOTH_WAYS = "`{}_rnn` both ways: three parameters for each, any two states, any lengths."
_DYNAMIC: Any = {"defaults": {"time_first": False}}
_declare_rnn("static_rnn", _ONE_WAY.format("(T, N, I)"), {"sequence": [_AHEAD]})
_declare_rnn("static_bidirectional_rnn", _BOTH_WAYS.format("static"), {"joined": [_AHEAD, _BACK]})
_DOC = _ONE_WAY.format("(N, T, I) unless time is first")
_declare_rnn("dynamic_rnn", _DOC, {"sequence": [_AHEAD]}, **_DYNAMIC)
_APART = {"forward": [_AHEAD], "backward": [_BACK]}
_declare_rnn("dynamic_bidirectional_rnn", _BOTH_WAYS.format("dynamic"), _APART, **_DYNAMIC)


def _sru_gates(sums: Sequence[Any], bias: Any) -> tuple[Any, Any, Any]:
    """The candidate, and the forget and reset gates before their sigmoids."""
    forget_bias, reset_bias = blocks(flat(bias), 2)
    return sums[0], sums[1] + forget_bias, sums[2] + reset_bias


def _sru_run(x: Any, gates: Sequence[Any], c: Any, mask: Any) -> tuple[Any, Any]:
    """On (T, N, K). The mask multiplies tanh(c)."""
    candidate, forget, reset = gates

    def step(c: Any, terms: Any) -> Any:
        c = terms[0] * c + terms[1]
        return c, c

    _, c = over_time(step, c, (ops.sigmoid(forget), ops.sigmoid(-forget) * candidate))
    return ops.sigmoid(reset) * ops.tanh(c) * mask + ops.sigmoid(-reset) * x, c


def _sru_gradients(
    x: Any, gates: Sequence[Any], states: Sequence[Any], upstream: Sequence[Any], mask: Any
) -> tuple[Any, Any, Any]:
    """From the given c: x's part that skips the gates, the gradients of the sums, and dc0."""
    (candidate, forget, reset), (c0, c), (carried, g) = gates, states, upstream

    def step(carried: Any, terms: Any) -> Any:
        dc = terms[0] + carried
        return dc * terms[1], dc

    through_h = ops.tanh_bp(c, g * ops.sigmoid(reset) * mask)
    carried, dc = over_time(step, carried, (through_h, ops.sigmoid(forget)), reverse=True)
    previous = ops.concat(c0[None], c[:-1])
    dforget = ops.sigmoid_bp(forget, dc * (previous - candidate))
    dreset = ops.sigmoid_bp(reset, g * (ops.tanh(c) * mask - x))
    return g * ops.sigmoid(-reset), (dc * ops.sigmoid(-forget), dforget, dreset), carried


def _bias_gradient(dsums: Sequence[Any]) -> Any:
    return ops.reduce_sum(ops.concat(*dsums[1:], axis=2), axes=(0, 1))


def _sru_options(x: str, weights: str, dbias: str, *constraints: Any) -> tuple[Any, Any]:
    """Those of a layer and of its gradient, from the patterns of three arrays."""
    shapes = {"x c": x, "weights": weights, "bias": "2*features", "c0 mask": "batch features"}
    backward = {"bias": vector("2*features"), "dweights": f"batch {weights}", "dbias": dbias}
    backward |= {"g_h": x, "g_last_c": "batch features"}
    both = {"constraints": constraints, "gives": "floats"}
    later = {"inputs": {"c g_last_c g_h mask?": Float}}
    return (
        {"outputs": "h c", "shapes": shapes | {"h": x}, "own_bp": True, **both},
        {"outputs": "dx dweights dbias dc0", "shapes": shapes | backward, **later, **both},
    )


_SRU = (2, 3, 4), (9, 3), (6,), (2, 3)
_LAYER, _LAYER_BP = _sru_options("batch features time", "3*features features", "1 2*features")


@form(Sample(*_SRU), **_LAYER)
@rounded_once
def sru(x: Float, weights: Float, bias: Float, c0: Float, mask: Float = None) -> Any:
    """`sru_cell` over x of shape (N, K, T), with weights (3K, K). The mask multiplies x."""
    x = move_axis(x, 2, 0) * (1 if mask is None else mask)
    gates = _sru_gates(blocks(x @ weights.T, 3), bias)
    return tuple(move_axis(y, 0, 2) for y in _sru_run(x, gates, c0, 1))


@form(Sample(*_SRU, (2, 3, 4), (2, 3), (2, 3, 4)), **_LAYER_BP)
@rounded_once
def sru_bp(x: Float, weights: Float, bias: Float, c0: Float, *later: Any) -> Any:
    """The gradient of `sru`, from its c. dweights has a matrix for each item of the batch."""
    c, g_last_c, g_h, mask = later
    x, c, g_h = (move_axis(each, 2, 0) for each in (x, c, g_h))
    mask = 1 if mask is None else mask
    x = x * mask
    gates = _sru_gates(blocks(x @ weights.T, 3), bias)
    skipping, dsums, dc0 = _sru_gradients(x, gates, (c0, c), (g_last_c, g_h), 1)
    joined = ops.concat(*dsums, axis=2)
    dx = (joined @ weights + skipping) * mask
    dweights = move_axis(joined, 0, 2) @ move_axis(x, 0, 1)
    return move_axis(dx, 0, 2), dweights, _bias_gradient(dsums)[None], dc0


def _half_turned(x: Any) -> Any:
    """With time reversed for the second half of the features."""
    ahead, back = blocks(x, 2)
    return ops.concat(ahead, back[::-1], axis=2)


def _interleaved_gates(x: Any, weights: Any, bias: Any) -> tuple[Any, Any, Any]:
    sums = ops.unstack(ops.reshape(x @ weights, (*x.shape, 3)), axis=3)
    return _sru_gates([_half_turned(each) for each in sums], bias)


def features_pair_up(x: TensorSpec) -> None:
    """x has an even number of features, half for each direction."""
    if isinstance(features := x.shape[2], int):
        expect(features % 2 == 0, "x", "an even size on axis 2", f"shape {x.shape}")


_SRU_BI = (3, 2, 4), (4, 12), (8,), (2, 4)
_ODD = (3, 2, 1), (1, 3), (2,), (2, 1)
_BI, _BI_BP = _sru_options(
    "time batch features", "features 3*features", "2*features", features_pair_up
)


@form(Sample(*_SRU_BI), Sample(*_ODD, violates="features_pair_up"), **_BI)
@rounded_once
def sru_bi(x: Float, weights: Float, bias: Float, c0: Float, mask: Float = None) -> Any:
    """An SRU on (T, N, 2K), whose second K features run backwards.

    Each feature has three adjacent columns of weights. The mask multiplies x and tanh(c).
    """
    mask = 1 if mask is None else mask
    x = x * mask
    gates = _interleaved_gates(x, weights, bias)
    return tuple(map(_half_turned, _sru_run(_half_turned(x), gates, c0, mask)))


@form(
    Sample(*_SRU_BI, (3, 2, 4), (2, 4), (3, 2, 4)),
    Sample(*_ODD, (3, 2, 1), (2, 1), (3, 2, 1), violates="features_pair_up"),
    **_BI_BP,
)
@rounded_once
def sru_bi_bp(x: Float, weights: Float, bias: Float, c0: Float, *later: Any) -> Any:
    """The gradient of `sru_bi`, from its c. dweights has a matrix for each item of the batch."""
    c, g_last_c, g_h, mask = later
    mask = 1 if mask is None else mask
    x = x * mask
    states, upstream = (c0, _half_turned(c)), (g_last_c, _half_turned(g_h))
    gates = _interleaved_gates(x, weights, bias)
    skipping, dsums, dc0 = _sru_gradients(_half_turned(x), gates, states, upstream, mask)
    joined = ops.stack(*map(_half_turned, dsums), axis=3)
    joined = ops.reshape(joined, (*x.shape[:2], weights.shape[1]))
    dx = (joined @ weights.T + _half_turned(skipping)) * mask
    return dx, move_axis(x, 0, 2) @ move_axis(joined, 0, 1), _bias_gradient(dsums), dc0
