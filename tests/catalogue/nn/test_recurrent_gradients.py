from functools import partial

import numpy as np
import pytest
from opsreg.kernels.portable import pieces
from opsreg.kernels.portable.nn import recurrent

from opsreg import execute
from tests.autograd import assert_keeps_the_memory_bound, assert_matches_autograd, seeds, torch
from tests.draws import Draw

GATES = {"rnn": 1, "gru": 3, "lstm": 4}
DEFAULTS = {"rnn": ["tanh"], "gru": ["sigmoid", "tanh"], "lstm": ["sigmoid", "tanh", "tanh"]}
ALPHA, BETA = 0.4, 0.6
FUNCTIONS = {
    "sigmoid": lambda x: x.sigmoid(),
    "tanh": lambda x: x.tanh(),
    "relu": lambda x: x.relu(),
    "softsign": lambda x: x / (1 + x.abs()),
    "softplus": lambda x: x.exp().log1p(),
    "leakyrelu": lambda x: torch().nn.functional.leaky_relu(x, ALPHA),
    "thresholdedrelu": lambda x: torch().nn.functional.threshold(x, ALPHA, 0),
    "elu": lambda x: torch().nn.functional.elu(x, ALPHA),
    "affine": lambda x: ALPHA * x + BETA,
    "scaledtanh": lambda x: ALPHA * (BETA * x).tanh(),
    "hardsigmoid": lambda x: (ALPHA * x + BETA).clamp(0, 1),
}


def step(op, options, names, wx, r, r_bias, peepholes, h, c=None):
    """The equations of ONNX's specification."""
    limit = options.get("clip") or np.inf
    f, g = (lambda x, i=i: FUNCTIONS[names[i % len(names)]](x.clamp(-limit, limit)) for i in (0, 1))
    rh = h @ r.T + r_bias
    if op == "rnn":
        return (f(wx + rh),)
    if op == "gru":
        update, reset, _ = f(wx + rh).chunk(3, 1)
        late = (reset * h) @ r.chunk(3)[2].T + r_bias.chunk(3)[2]
        recalled = reset * rh.chunk(3, 1)[2] if options["linear_before_reset"] else late
        return ((1 - update) * g(wx.chunk(3, 1)[2] + recalled) + update * h,)
    (i, o, forget, new), (p_i, p_o, p_f) = (wx + rh).chunk(4, 1), peepholes.chunk(3)
    admit = f(i + p_i * c)
    c = (1 - admit if options.get("input_forget") else f(forget + p_f * c)) * c + admit * g(new)
    return f(o + p_o * c) * FUNCTIONS[names[2]](c), c


def spelt_out(op, options, x, w, r, bias, lengths, *rest):
    t, is_batch_first = torch(), options["batch_first"]
    initial, peepholes = (rest[:2], rest[2]) if op == "lstm" else (rest, None)
    if is_batch_first:
        x, *initial = (each if each is None else each.transpose(0, 1) for each in (x, *initial))
    (steps, batch, _), (count, rows, hidden) = x.shape, r.shape
    bias = x.new_zeros(count, 2 * rows) if bias is None else bias
    peepholes = x.new_zeros(count, 3 * hidden) if peepholes is None else peepholes
    lengths = (t.full((batch,), steps) if lengths is None else lengths)[:, None]
    names, each = options.get("activations", DEFAULTS[op]), len(DEFAULTS[op])
    ys, finals = [], []
    for d in range(count):
        states, y = [x.new_zeros(batch, hidden) if s is None else s[d] for s in initial], {}
        own = names[-each:] if d else names[:each]
        for i in range(steps)[:: -1 if d or options["direction"] == "reverse" else 1]:
            wx = x[i] @ w[d].T + bias[d, :rows]
            new = step(op, options, own, wx, r[d], bias[d, rows:], peepholes[d], *states)
            states = [t.where(i < lengths, *pair) for pair in zip(new, states, strict=True)]
            y[i] = states[0] * (i < lengths)
        ys.append(t.stack([y[i] for i in range(steps)]))
        finals.append([state * (lengths > 0) for state in states])
    y = t.stack(ys, 1)
    finals = [t.stack(states, int(is_batch_first)) for states in zip(*finals, strict=True)]
    return y.permute(2, 0, 1, 3) if is_batch_first else y, *finals


def random_call(draw, op, steps, batch, features, hidden):
    direction, is_batch_first = draw.one_of("forward", "reverse", "bidirectional"), draw.flag()
    count, rows = 1 + (direction == "bidirectional"), GATES[op] * hidden
    state = (batch, count, hidden) if is_batch_first else (count, batch, hidden)
    inputs = [
        (batch, steps, features) if is_batch_first else (steps, batch, features),
        *(draw.normal(count, rows, size) / (size + 1) ** 0.5 for size in (features, hidden)),
        draw.maybe(draw.normal(count, 2 * rows) / 2),
        draw.maybe(np.array(draw.integers(0, steps, batch))),
        draw.maybe(state),
        *([draw.maybe(state), None] if op == "lstm" else []),
    ]
    options = {"direction": direction, "batch_first": bool(is_batch_first)}
    if op == "gru":
        options["linear_before_reset"] = bool(draw.flag())
    return inputs, options


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("seed", seeds(8, 30))
def test_every_option_in_segments_of_any_size(op, seed, monkeypatch):
    draw = Draw(seed)
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", draw.one_of(1, 2**19))
    monkeypatch.setattr(recurrent, "TAPE_BYTES", draw.one_of(0, 2**25))
    inputs, options = random_call(draw, op, *draw.integers(1, 5, 4))
    count, _, hidden = inputs[2].shape
    options["clip"] = draw.maybe(0.7)
    if seed % 3:
        names = [draw.one_of(*FUNCTIONS) for _ in DEFAULTS[op] * draw.one_of(1, count)]
        options |= {"activations": names, "alphas": [ALPHA] * 6, "betas": [BETA] * 6}
    if op == "lstm":
        inputs[-1], options["input_forget"] = draw.maybe((count, 3 * hidden)), bool(draw.flag())
    assert_matches_autograd(op, partial(spelt_out, op, options), *inputs, **options)


@pytest.mark.parametrize(
    ("op", "order"), [("rnn", [0]), ("gru", [1, 0, 2]), ("lstm", [0, 2, 3, 1])]
)
def test_they_are_pytorchs_own_layers(op, order):
    t = torch()
    module = getattr(t.nn, op.upper())(3, 2, bidirectional=True).double()

    def peer(x, w, r, bias, _, *states):
        parts = [part for d in (0, 1) for part in (w[d], r[d], *bias[d].chunk(2))]
        reordered = [part.unflatten(0, (-1, 2))[order].flatten(0, 1) for part in parts]
        weights = dict(zip(dict(module.named_parameters()), reordered, strict=True))
        y, last = t.func.functional_call(
            module, weights, (x, states[:2] if op == "lstm" else states[0])
        )
        return y.unflatten(2, (2, 2)).transpose(1, 2), *(last if op == "lstm" else [last])

    rows, options = 2 * GATES[op], {"linear_before_reset": True} if op == "gru" else {}
    inputs = [(5, 4, 3), (2, rows, 3), (2, rows, 2), (2, 2 * rows), None, (2, 4, 2)]
    inputs += [(2, 4, 2), None] if op == "lstm" else []
    assert_matches_autograd(op, peer, *inputs, direction="bidirectional", **options)


def test_padding_never_reaches_a_gradient():
    draw = Draw(0)
    x, w, g, g_h = (
        draw.normal(3, 1, 2),
        draw.normal(1, 6, 2),
        draw.normal(3, 1, 1, 2),
        draw.normal(1, 1, 2),
    )
    x[2] = g[2] = np.nan
    dx, *weights = execute("gru_bp", x, w, w, g, g_h, lengths=[2])
    short, *expected = execute("gru_bp", x[:2], w, w, g[:2], g_h)
    np.testing.assert_allclose(dx, [*short, [[0, 0]]], atol=1e-6)
    np.testing.assert_allclose(weights, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["portable", None])
@pytest.mark.parametrize(("op", "steps", "batch"), [("lstm", 300, 2000), ("gru", 1, 300_000)])
def test_layers_keep_the_memory_bound(op, steps, batch, kernel):
    x, r = np.zeros((steps, batch, 1), np.float32), np.zeros((1, 16 * GATES[op], 16), np.float32)
    assert_keeps_the_memory_bound(op, x, r[..., :1], r, kernel=kernel)
