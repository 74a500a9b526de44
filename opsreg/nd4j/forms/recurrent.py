"""GRUs, plain RNNs and simple recurrent units. N is the batch, T time, I inputs and U units."""

from collections.abc import Sequence
from typing import Any

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, flat, move_axis, rounded_once
from opsreg.catalogue.nn.recurrent_cells import blocks, gru_step
from opsreg.core.dtypes import INT64
from opsreg.core.opdef import Sample
from opsreg.nd4j.arguments import expect
from opsreg.nd4j.declaring import Float, Real, form, respell

respell(__name__, "sru_cell", "sruCell")


@form(
    Sample((2, 3), (2, 4), (7, 8), (7, 4), (8,), (4,)),
    name="gruCell",
    outputs="reset update candidate new_h",
    ranks={"x": 2, "h": 2},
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
    bias = ops.concat(flat(gate_bias), flat(candidate_bias))
    return gru_step(h, x @ weights[: x.shape[1]] + bias, weights[x.shape[1] :])


@form(Sample((3, 2, 5), (2, 4), (5, 12), (4, 12), (12,)), ranks={"x": 3})
def gru(x: Float, h: Float, weights: Float, recurrence: Float, bias: Float) -> Any:
    """`gru_cell` over x of shape (T, N, I). It gives every step's h."""

    def update_first(each: Any) -> Any:
        reset, update, candidate = blocks(each, 3)
        return ops.concat(update, reset, candidate, axis=-1).T[None]

    bias = update_first(flat(bias))
    biases = ops.concat(bias, ops.zeros_like(bias), axis=1)
    return ops.gru(x, update_first(weights), update_first(recurrence), biases, None, h[None])[0][
        :, 0
    ]


def _rnn(x: Any, parameters: Sequence[Any], h: Any, lengths: Any, direction: str) -> Any:
    weights, recurrence, bias = parameters
    h = None if h is None else as_dtype_of(h, x.dtype)[None]
    if lengths is not None:
        lengths = ops.minimum(as_dtype_of(flat(lengths), INT64), len(x))
    y, last = ops.rnn(
        x, weights.T[None], recurrence.T[None], flat(bias)[None], lengths, h, direction=direction
    )
    if lengths is not None and h is not None:  # the built-in op ends an empty sequence in 0
        last = ops.select(lengths[:, None] == 0, h, last)
    return y[:, 0], last[0]


def _states_and_lengths(others: Sequence[Any], count: int) -> tuple[Sequence[Any], Any]:
    """The initial states are matrices, and the lengths are not."""
    has_states = len(others) >= count and (len(others) > count or others[0].ndim == 2)
    rest = others[count:] if has_states else others
    expect(len(rest) < 2, "inputs", f"{count} states or none, and lengths or none", len(others))
    return others[:count] if has_states else [None] * count, rest[0] if rest else None


_RNN = (5, 4), (4, 4), (8,)


def _declare_rnns(kind: str, **options: Any) -> None:
    layout = "x is (N, T, I) unless time is first." if options else "x is (T, N, I)."
    doc = f"An RNN of tanh, whose bias (2U) has two halves to add. {layout}"

    @form(
        Sample((3, 2, 5), *_RNN),
        name=f"{kind}_rnn",
        doc=f"{doc} A first h and lengths may follow.",
        outputs="sequence last_h",
        ranks={"x": 3},
        **options,
    )
    def one_way(
        x: Float, weights: Float, recurrence: Float, bias: Float, *maybe_others: Real, **given: bool
    ) -> Any:
        time = int(not given.get("time_first", True))
        (h,), lengths = _states_and_lengths(maybe_others, 1)
        y, h = _rnn(move_axis(x, time, 0), (weights, recurrence, bias), h, lengths, "forward")
        return move_axis(y, 0, time), h

    @form(
        Sample((3, 2, 5), *_RNN, *_RNN),
        name=f"{kind}_bidirectional_rnn",
        doc=f"`{kind}_rnn` both ways: three parameters for each, any two states, any lengths.",
        outputs=f"{'forward backward' if options else 'joined'} forward_h backward_h",
        ranks={"x": 3},
        **options,
    )
    def both_ways(x: Float, *others: Real, **given: bool) -> Any:
        expect(len(others) >= 6, "inputs", "x and 6 parameters", len(others) + 1)
        time = int(not given.get("time_first", True))
        states, lengths = _states_and_lengths(others[6:], 2)
        x = move_axis(x, time, 0)
        ahead, ahead_h = _rnn(x, others[:3], states[0], lengths, "forward")
        back, back_h = _rnn(x, others[3:6], states[1], lengths, "reverse")
        ys = (ahead, back) if options else (ops.concat(ahead, back, axis=2),)
        return *(move_axis(y, 0, time) for y in ys), ahead_h, back_h


_declare_rnns("static")
_declare_rnns("dynamic", i="time_first", defaults={"time_first": False})


def _sru_gates(sums: Sequence[Any], bias: Any) -> tuple[Any, Any, Any]:
    """The candidate, and the forget and reset gates before their sigmoids."""
    forget_bias, reset_bias = blocks(flat(bias), 2)
    return sums[0], sums[1] + forget_bias, sums[2] + reset_bias


def _sru_run(x: Any, gates: Sequence[Any], c: Any, mask: Any) -> tuple[Any, Any]:
    """On (T, N, K). The mask multiplies tanh(c)."""
    candidate, forget, reset = gates
    expect(c.shape == x.shape[1:], "c0", f"shape {x.shape[1:]}", f"shape {c.shape}")
    cs = []
    terms = ops.sigmoid(forget), ops.sigmoid(-forget) * candidate
    for kept, added in zip(*map(ops.unstack, terms), strict=True):
        c = kept * c + added
        cs.append(c)
    c = ops.stack(*cs)
    return ops.sigmoid(reset) * ops.tanh(c) * mask + ops.sigmoid(-reset) * x, c


def _sru_gradients(
    x: Any, gates: Sequence[Any], states: Sequence[Any], upstream: Sequence[Any], mask: Any
) -> tuple[Any, Any, Any]:
    """From the given c: x's part that skips the gates, the gradients of the sums, and dc0."""
    (candidate, forget, reset), (c0, c), (carried, g) = gates, states, upstream
    expect(c.shape == g.shape == x.shape, "c, g_h", "the shape of x", (c.shape, g.shape))
    through_h = ops.unstack(ops.tanh_bp(c, g * ops.sigmoid(reset) * mask))
    dcs = []
    for own, kept in zip(through_h[::-1], ops.unstack(ops.sigmoid(forget))[::-1], strict=True):
        dcs.append(own + carried)
        carried = dcs[-1] * kept
    dc, previous = ops.stack(*dcs[::-1]), ops.concat(c0[None], c[:-1])
    dforget = ops.sigmoid_bp(forget, dc * (previous - candidate))
    dreset = ops.sigmoid_bp(reset, g * (ops.tanh(c) * mask - x))
    return g * ops.sigmoid(-reset), (dc * ops.sigmoid(-forget), dforget, dreset), carried


def _bias_gradient(dsums: Sequence[Any]) -> Any:
    return ops.reduce_sum(ops.concat(*dsums[1:], axis=2), axes=(0, 1))


_SRU = (2, 3, 4), (9, 3), (6,), (2, 3)


@form(Sample(*_SRU), outputs="h c", ranks={"x": 3}, own_bp=True)
@rounded_once
def sru(x: Float, weights: Float, bias: Float, c0: Float, mask: Float = None) -> Any:
    """`sru_cell` over x of shape (N, K, T), with weights (3K, K). The mask multiplies x."""
    x = move_axis(x, 2, 0) * (1 if mask is None else mask)
    gates = _sru_gates(blocks(x @ weights.T, 3), bias)
    return tuple(move_axis(y, 0, 2) for y in _sru_run(x, gates, c0, 1))


@form(Sample(*_SRU, (2, 3, 4), (2, 3), (2, 3, 4)), outputs="dx dweights dbias dc0")
@rounded_once
def sru_bp(
    x: Float,
    weights: Float,
    bias: Float,
    c0: Float,
    c: Float,
    g_last_c: Float,
    g_h: Float,
    mask: Float = None,
) -> Any:
    """The gradient of `sru`, from its c. dweights has a matrix for each item of the batch."""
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


_SRU_BI = (3, 2, 4), (4, 12), (8,), (2, 4)


@form(Sample(*_SRU_BI), outputs="h c", ranks={"x": 3}, own_bp=True)
@rounded_once
def sru_bi(x: Float, weights: Float, bias: Float, c0: Float, mask: Float = None) -> Any:
    """An SRU on (T, N, 2K), whose second K features run backwards.

    Each feature has three adjacent columns of weights. The mask multiplies x and tanh(c).
    """
    mask = 1 if mask is None else mask
    x = x * mask
    gates = _interleaved_gates(x, weights, bias)
    return tuple(map(_half_turned, _sru_run(_half_turned(x), gates, c0, mask)))


@form(Sample(*_SRU_BI, (3, 2, 4), (2, 4), (3, 2, 4)), outputs="dx dweights dbias dc0")
@rounded_once
def sru_bi_bp(
    x: Float,
    weights: Float,
    bias: Float,
    c0: Float,
    c: Float,
    g_last_c: Float,
    g_h: Float,
    mask: Float = None,
) -> Any:
    """The gradient of `sru_bi`, from its c. dweights has a matrix for each item of the batch."""
    mask = 1 if mask is None else mask
    x = x * mask
    states, upstream = (c0, _half_turned(c)), (g_last_c, _half_turned(g_h))
    gates = _interleaved_gates(x, weights, bias)
    skipping, dsums, dc0 = _sru_gradients(_half_turned(x), gates, states, upstream, mask)
    joined = ops.stack(*map(_half_turned, dsums), axis=3)
    joined = ops.reshape(joined, (*x.shape[:2], weights.shape[1]))
    dx = (joined @ weights.T + _half_turned(skipping)) * mask
    return dx, move_axis(x, 0, 2) @ move_axis(joined, 0, 1), _bias_gradient(dsums), dc0
