"""Random definitions of formulas, reductions and views, against PyTorch in float64."""

import numpy as np
import pytest

import opsreg
from opsreg import ops
from opsreg.graph import Builder


def random_function(seed, shapes):
    """`function(library, *inputs)`. Its steps are chosen on NumPy arrays, so their shapes fit."""
    random = np.random.default_rng(seed)
    values, steps = [np.zeros(shape) for shape in shapes], []
    while len(steps) < 9:
        a, b = (len(values) - min(random.geometric(0.35), len(values)) for _ in "ab")
        rank = values[a].ndim
        axes = tuple(np.flatnonzero(random.random(rank) < 0.45).tolist())
        step = (str(random.choice(list(STEPS))), a, b, axes, bool(random.integers(2)))
        try:
            values.append(np.zeros(shape_after(step, values)))
        except ValueError:
            continue
        steps.append(step)
    other = random.integers(len(shapes), len(values) - 1)

    def function(is_ours, *inputs):
        known = list(inputs)
        for name, a, b, axes, keep in steps:
            known.append(STEPS[name][not is_ours](known[a], known[b], axes, keep))
        return known[-1], known[other]

    return function


def shape_after(step, values):
    name, a, b, axes, keep = step
    if name in ("mean", "sum", "logsumexp", "softmax", "norm"):
        if not axes:
            raise ValueError
        return values[a].shape if name == "softmax" else values[a].sum(axes, keepdims=keep).shape
    if name == "widen":
        return values[a][..., None].shape if values[a].ndim < 4 else np.broadcast_shapes(2, 3)
    return (
        values[a].T.shape
        if name == "turn"
        else np.broadcast_shapes(values[a].shape, values[b].shape)
    )


def both(function):
    return function, function


STEPS = {
    "add": both(lambda a, b, *_: a + 0.5 * b),
    "ratio": both(lambda a, b, *_: a / (1 + b * b)),
    "gate": (lambda a, b, *_: a * ops.tanh(b), lambda a, b, *_: a * b.tanh()),
    "choose": (
        lambda a, b, *_: ops.select(a > 0.123, ops.sin(a), b),
        lambda a, b, *_: a.sin().where(a > 0.123, b),
    ),
    "widen": both(lambda a, *_: a[..., None]),
    "turn": (lambda a, *_: a.T, lambda a, *_: a.permute(list(range(a.ndim))[::-1])),
    "softmax": (
        lambda a, b, axes, keep: ops.softmax(a, axis=axes[0]),
        lambda a, b, axes, keep: a.softmax(axes[0]),
    ),
    "norm": (
        lambda a, b, axes, keep: ops.reduce_norm2(a, axes=axes, keepdims=keep),
        lambda a, b, axes, keep: (a * a).sum(axes, keep).sqrt(),
    ),
    **{
        name: (
            lambda a, b, axes, keep, op=f"reduce_{name}": getattr(ops, op)(
                a, axes=axes, keepdims=keep
            ),
            lambda a, b, axes, keep, op=name: getattr(a, op)(axes, keep),
        )
        for name in ("mean", "sum", "logsumexp")
    },
}


@pytest.mark.parametrize(
    ("seed", "kernel"),
    [
        *((seed, "portable") for seed in range(12)),
        *(pytest.param(seed, "cpu", marks=pytest.mark.slow) for seed in range(12, 30)),
    ],
)
def test_values_and_gradients(seed, kernel, registry):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(seed)
    sizes = random.choice([1, 3, 40, 70] if kernel == "cpu" else [1, 2, 3, 4], 3).tolist()
    shapes = [tuple(sizes), (sizes[2],), (sizes[0], 1, sizes[2])]
    function, inputs = random_function(seed, shapes), [random.standard_normal(s) for s in shapes]
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = function(False, *tensors)
    upstream = [np.asarray(random.standard_normal(y.shape)) for y in expected]
    gradients = torch.autograd.grad(
        expected, tensors, list(map(torch.tensor, upstream)), materialize_grads=True
    )

    op = opsreg.define(
        lambda x, y, z: function(True, x, y, z), name="f", outputs=["a", "b"], registry=registry
    )
    actual = [*op(*inputs, kernel=kernel)]
    actual += opsreg.execute("f_bp", *inputs, *upstream, kernel=kernel, registry=registry)
    g = Builder(registry=registry)
    values = [
        g.input(name, [None] * x.ndim, x.dtype) for name, x in zip("xyz", inputs, strict=True)
    ]
    if kernel == "cpu":
        session = opsreg.Session(g.build(**dict(zip("ab", op(*values), strict=True))))
        actual += session.run(dict(zip("xyz", inputs, strict=True))).values()
    for ours, theirs in zip(actual, [*expected, *gradients, *expected], strict=False):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), 1e-9, 1e-9, strict=True)
