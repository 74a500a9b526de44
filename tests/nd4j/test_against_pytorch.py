"""The forms and their gradients against the same sums written in PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opsreg.nd4j import execute
from tests.helpers import normal

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.slow


def as_tuple(given):
    return given if isinstance(given, tuple) else (given,)


def compared(name, peer, shapes, **lists):
    """Checks the outputs. Gives the inputs, upstream gradients and the gradients to expect."""
    xs = [normal(x, "float64", k) / 2 if type(x) is tuple else x for k, x in enumerate(shapes)]
    tensors = [torch.tensor(x, requires_grad=x.dtype == float) for x in xs]
    ys = as_tuple(peer(*tensors))
    assert_all_close(execute(name, *xs, **lists), [y.detach() for y in ys])
    gs = [normal(y.shape, "float64", 9) for y in ys]
    leaves = [x for x in tensors if x.requires_grad]
    slopes = torch.autograd.grad(ys, leaves, list(map(torch.tensor, gs)), materialize_grads=True)
    return xs, gs, slopes


def assert_all_close(found, expected):
    for ours, theirs in zip(as_tuple(found), expected, strict=True):
        assert_allclose(ours, np.asarray(theirs), rtol=1e-9, atol=1e-10, strict=True)


def assert_matches(name, peer, *shapes, **lists):
    xs, gs, slopes = compared(name, peer, shapes, **lists)
    assert_all_close(execute(f"{name}_bp", *xs, *gs, **lists), slopes)


def test_convolutions():
    def causal(x, w, b):
        return F.conv1d(F.pad(x.mT, (4, 0)), w.permute(2, 1, 0), b, 2, dilation=2).mT

    assert_matches("conv1d", causal, (2, 9, 3), (3, 3, 4), (4,), i_args=[3, 2, 0, 2, 2, 1])
    assert_matches(
        "depthwise_conv2d",
        lambda x, w: F.conv2d(x, w.transpose(0, 1).reshape(6, 1, 2, 2), padding=(1, 0), groups=3),
        *[(2, 3, 4, 4), (2, 3, 2, 2)],
        i_args=[2, 2, 1, 1, 1, 0, 1, 1, 0, 0, 1],
    )
    assert_matches(
        "deconv2d",
        lambda x, w: F.conv_transpose2d(x, w.permute(3, 2, 0, 1), stride=2)[..., :-1, :-1],
        *[(1, 3, 3, 2), (3, 3, 4, 3)],
        i_args=[3, 3, 2, 2, 0, 0, 1, 1, 1],
    )
    lists = {"i_args": [3, 3, 2, 2, 1, 1, 1, 1, 0, 0, 1]}
    shapes = (2, 3, 6, 5), (4, 3, 3, 3)
    (x, w), (g,), slopes = compared(
        "conv2d", lambda x, w: F.conv2d(x, w, None, 2, 1), shapes, **lists
    )
    assert_all_close(execute("conv2d_input_bp", x.shape, w, g, **lists), slopes[:1])


def test_windows():
    lists = {"i_args": [2, 3, 2, 1, 1, 1, 1, 1, 0]}
    assert_matches(
        "im2col",
        lambda x: F.unfold(x, (2, 3), 1, 1, (2, 1)).reshape(2, 2, 2, 3, 3, 4),
        (2, 2, 5, 4),
        **lists,
    )
    x = normal((2, 2, 5, 4), "float64")
    y, places = F.max_pool2d(torch.tensor(x), (2, 3), (2, 1), 1, return_indices=True)
    places += torch.tensor([0, 20])[:, None, None]
    assert_all_close(execute("max_pool_with_argmax", x, **lists), (y, places))


LOSSES = {
    "huber_loss": (lambda p, labels: F.huber_loss(p, labels, "none", 0.7), [], [0.7]),
    "hinge_loss": (lambda p, labels: F.relu(1 - (2 * labels - 1) * p), [], []),
    "log_poisson_loss": (
        lambda p, labels: F.poisson_nll_loss(p, labels, reduction="none"),
        [0],
        [],
    ),
    "mean_pairwssqerr_loss": (
        lambda p, labels: (
            (((p - labels)[:, None] - (p - labels)[..., None]) ** 2).sum((1, 2))[:, None] / 6
        ),
        [],
        [],
    ),
}


@pytest.mark.parametrize("reduction", [1, 2, 3])
@pytest.mark.parametrize("name", LOSSES)
def test_weighted_losses(name, reduction):
    loss, i_args, t_args = LOSSES[name]

    def peer(p, w, labels):
        losses = loss(p, labels)
        w = w.expand_as(losses)
        return (w * losses).sum() / [1, w.sum(), (w != 0).sum()][reduction - 1]

    lists = {"i_args": [reduction, *i_args], "t_args": t_args}
    xs, (g,), slopes = compared(name, peer, [(3, 4), np.array([[0.5], [0], [2]]), (3, 4)], **lists)
    assert_all_close(execute(f"{name}_grad", *xs, **lists), [slope / float(g) for slope in slopes])


def test_norms():
    assert_matches(
        "layer_norm",
        lambda x, gain, bias: F.layer_norm(x, (3, 4), eps=0) * gain[:, None] + bias[:, None],
        *[(2, 3, 4), (3,), (3,)],
        i_args=[1, 2],
    )
    assert_matches("standardize", lambda x: F.layer_norm(x, (4,), eps=0), (3, 4), i_args=[1])
    assert_matches(
        "clipbynorm",
        lambda x: 2 * x / x.norm(dim=1, keepdim=True).clamp(min=2),
        (5, 4),
        i_args=[1],
        t_args=[2],
    )
    x, gain, bias = normal((2, 3, 2, 2), "float64"), np.arange(3.0), np.ones(3)
    mean, variance = torch.zeros(3).double(), torch.zeros(3).double()
    y = F.batch_norm(
        torch.tensor(x), mean, variance, *map(torch.tensor, (gain, bias)), True, 1, 1e-3
    )
    assert_all_close(execute("fused_batch_norm", x, gain, bias, i_args=[1, 1]), (y, mean, variance))


MASK = np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]])


def attended(q, k, v):
    mask = torch.tensor(MASK == 1)[:, None, None]
    return F.scaled_dot_product_attention(q.mT, k.mT, v.mT, mask).mT


def many_heads(q, k, v, wq, wk, wv, wo):
    heads = (torch.einsum("hpf,nft->nhpt", w, x) for w, x in ((wq, q), (wk, k), (wv, v)))
    return torch.einsum("nct,co->not", attended(*heads).flatten(1, 2), wo)


@pytest.mark.parametrize(
    ("name", "peer", "shapes"),
    [
        ("dot_product_attention", attended, [(2, 3, 4, 6), (2, 3, 4, 5), (2, 3, 2, 5)]),
        (
            "multi_head_dot_product_attention",
            many_heads,
            [(2, 4, 6), (2, 3, 5), (2, 2, 5), (2, 3, 4), (2, 3, 3), (2, 3, 2), (6, 7)],
        ),
    ],
)
def test_attention(name, peer, shapes):
    xs, gs, slopes = compared(name, peer, shapes, mask=MASK, i_args=[1, 0])
    assert_all_close(execute(f"{name}_bp", *xs, *gs, MASK, i_args=[1]), slopes)


def gru_step(x, h, w, wc, b, bc):
    r, u = torch.sigmoid(torch.cat([x, h], 1) @ w + b).chunk(2, 1)
    c = torch.tanh(torch.cat([x, r * h], 1) @ wc + bc)
    return r, u, c, u * h + (1 - u) * c


def test_grus():
    def sequence(xs, h, wx, wh, b):
        w, hs = torch.cat([wx, wh]), []
        for x in xs:
            hs.append(h := gru_step(x, h, w[:, :8], w[:, 8:], b[:8], b[8:])[3])
        return torch.stack(hs)

    assert_matches("gruCell", gru_step, (2, 3), (2, 4), (7, 8), (7, 4), (8,), (4,))
    assert_matches("gru", sequence, (3, 2, 5), (2, 4), (5, 12), (4, 12), (12,))


def lstm_step(i, f, z, o, c, holes, clip, out=torch.tanh):
    i, f, z = torch.sigmoid(i + holes[0] * c), torch.sigmoid(f + holes[1] * c), torch.tanh(z)
    c = (f * c + i * z).clamp(-(clip or np.inf), clip or np.inf)
    o = torch.sigmoid(o + holes[2] * c)
    return i, c, f, o, z, out(c), o * out(c)


def test_lstm_blocks_and_cells():
    def block(xs, c, h, w, pi, pf, po, b):
        steps = []
        for x in xs.unbind(2):
            i, z, f, o = (torch.cat([x, h], 1) @ w + b).chunk(4, 1)
            steps.append(lstm_step(i, f + 1, z, o, c, (pi, pf, po), 0.6))
            c, h = steps[-1][1], steps[-1][6]
        return tuple(torch.stack(each, 2) for each in zip(*steps, strict=True))

    shapes = np.array(5), (2, 4, 5), (2, 3), (2, 3), (7, 12), (3,), (3,), (3,), (12,)
    compared("lstmBlock", lambda _, *xs: block(*xs), shapes, i_args=[1, 1], t_args=[1, 0.6])

    def cell(x, wx, wr, b, h, c, p):
        step = lstm_step(*(x @ wx + h @ wr + b).chunk(4, 1), c, p.chunk(3), 0)
        return step[6], step[1] * 0 + step[1].detach()

    lists = {"i_args": [2, 0, 0], "t_args": [0], "b_args": [True, True]}
    shapes = (2, 4), (4, 12), (3, 12), (12,), (2, 3), (2, 3), (9,)
    xs, (g, _), slopes = compared("lstmLayerCell", cell, shapes, **lists)
    assert_all_close(execute("lstmLayerCellBp", *xs, g, **lists), slopes)

    def projected(xs, h, c, wx, wh, p, wp, b):
        hs, cs = [], []
        for x in xs:
            _, c, *_, h = lstm_step(*(x @ wx + h @ wh + b).chunk(4, 1), c, p.chunk(3), 0)
            hs.append(h := (h @ wp).clamp(-0.3, 0.3))
            cs.append(c)
        return torch.stack(hs), torch.stack(cs)

    shapes = (3, 2, 4), (2, 2), (2, 3), (4, 12), (2, 12), (9,), (3, 2), (12,)
    assert_matches("lstm", projected, *shapes, i_args=[1, 1], t_args=[0, 0.3, 0])


@pytest.mark.parametrize("clip", [0, 0.7])
@pytest.mark.parametrize("direction", [0, 1, 3])
def test_the_lstm_layer(direction, clip):
    def one_item(xs, wx, wr, b, h, c, p, times):
        ys = [0 * h] * len(xs)
        for t in times:
            sums = (xs[t] @ wx + h @ wr + b).chunk(4)
            _, c, *_, h = lstm_step(*sums, c, p.chunk(3), clip, lambda c: 2 * torch.tanh(c / 4))
            ys[t] = h
        return torch.stack(ys), h * bool(times), c * bool(times)

    def one_way(x, lengths, wx, wr, b, h, c, p, times):
        items = (
            one_item(x[n], wx, wr, b, h[n], c[n], p, times(int(k))) for n, k in enumerate(lengths)
        )
        return tuple(map(torch.stack, zip(*items, strict=True)))

    def layer(x, wx, wr, b, lengths, *others):
        if direction < 2:
            times = (lambda k: range(3, 3 - k, -1)) if direction else range
            return one_way(x, lengths, wx, wr, b, *others, times)
        ahead, back = (
            one_way(x, lengths, *(each[way] for each in (wx, wr, b, *others)), times)
            for way, times in enumerate([range, lambda k: range(k)[::-1]])
        )
        return torch.cat([ahead[0], back[0]], 2), *map(
            torch.stack, zip(ahead[1:], back[1:], strict=True)
        )

    two = (2,) * (direction > 1)
    wx, wr, b, h, p = ((*two, *shape) for shape in [(5, 8), (2, 8), (8,), (3, 2), (6,)])
    lists = {"i_args": [1, direction, 2, 0, 6], "t_args": [clip, 2, 0.25], "b_args": [True] * 8}
    shapes = (3, 4, 5), wx, wr, b, np.array([4, 0, 2]), h, h, p
    xs, gs, slopes = compared("lstmLayer", layer, shapes, **lists)
    assert_all_close(
        execute("lstmLayer_bp", *xs, *gs, **lists), [*slopes[:4], np.zeros(3), *slopes[4:]]
    )


def test_the_bidirectional_sru():
    mask = np.array([[1, 0.5, 0, 1], [2, 1, 1, 0.25]])

    def sru(x, w, b, c0):
        x = x * torch.tensor(mask)
        z, f, r = (x @ w).unflatten(2, (4, 3)).unbind(3)
        f, r, halves = torch.sigmoid(f + b[:4]), torch.sigmoid(r + b[4:]), []
        for own, times in ((slice(2), range(3)), (slice(2, 4), range(2, -1, -1))):
            c, cs = c0[:, own], {}
            for t in times:
                c = cs[t] = f[t, :, own] * c + (1 - f[t, :, own]) * z[t, :, own]
            halves.append(torch.stack([cs[t] for t in range(3)]))
        c = torch.cat(halves, 2)
        return r * torch.tanh(c) * torch.tensor(mask) + (1 - r) * x, c * 0 + c.detach()

    xs, (g, _), slopes = compared("sru_bi", sru, [(3, 2, 4), (4, 12), (8,), (2, 4)], mask=mask)
    c = execute("sru_bi", *xs, mask)[1]
    dx, dw, db, dc0 = execute("sru_bi_bp", *xs, c, np.zeros((2, 4)), g, mask)
    assert_all_close((dx, dw.sum(0), db, dc0), slopes)
