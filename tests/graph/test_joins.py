"""Formulas write into their parts of a concat, and the gradients of slices are one join."""

import numpy as np
import pytest
from opsreg.kernels.cpu.threads import pool

import opsreg
from opsreg import Session, ops
from opsreg.graph import Builder, gradients
from opsreg.graph.runtime.plan import RUNS_BEFORE_RECORDING
from tests.helpers import normal

S = np.s_


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that Python has launched."""
    launched, run = [], pool.Job.run

    def counted(job, arrays):
        launched.append(job)
        run(job, arrays)

    monkeypatch.setattr(pool.Job, "run", counted)
    return launched


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return [a * cos - b * sin, a * sin + b * cos]


def test_a_rotary_embedding_is_one_job_each_way_at_any_size(jobs):
    traces = []

    def rotary(x, cos, sin):
        traces.append(x)
        return ops.concat(*rotated(x, *map(ops.stop_gradient, (cos, sin))), axis=-1)

    op = opsreg.define(rotary, registry=(registry := opsreg.Registry()))
    counts = []
    for half in (16, 24, 40):
        x, g = normal((3, 300, 2 * half)), normal((3, 300, 2 * half))[::-1].copy()
        cos, sin = np.cos(angles := normal((300, half))), np.sin(angles)
        jobs.clear()
        np.testing.assert_array_equal(op(x, cos, sin), np.concatenate(rotated(x, cos, sin), -1))
        assert len(jobs) == 1
        dx, _, _ = opsreg.execute("rotary_bp", x, cos, sin, g, registry=registry)
        np.testing.assert_array_equal(dx, np.concatenate(rotated(g, cos, -sin), -1))
        assert len(jobs) == 2
        counts.append(len(traces))
    assert counts[0] == counts[-1]


@pytest.mark.parametrize(
    "cuts",
    [
        [S[:, :16], S[:, 16:]],
        [S[:, ::2], S[:, 1::2]],
        [S[:, 3], S[:, 0], S[:, -1]],
        [S[:, 1:], S[:, :-1], S[::-1]],
        [S[:2, :20], S[2:], S[:2, 20:], S[1:3, 5:9]],
        [S[:, 4:4], S[:, :3], S[:, 3:]],
    ],
    ids=["halves", "interleaved", "gaps", "overlaps", "two axes", "short rows"],
)
def test_the_gradients_of_slices_are_one_step(cuts):
    g = Builder()
    x = g.input("x", ("N", 40))
    loss = sum(g.reduce_sum(x[cut] * x[cut]) for cut in cuts)
    session = Session(gradients(g.build(loss=loss), "loss", "x"))
    for rows in (4, 200):
        feeds = {"x": np.round(8 * normal((rows, 40)))}
        expected = np.zeros_like(feeds["x"])
        for cut in cuts:
            expected[cut] += 2 * feeds["x"][cut]
        for _ in range(RUNS_BEFORE_RECORDING + 2):
            np.testing.assert_array_equal(session.run(feeds)["x.grad"], expected)
    assert sum("strided_slice_bp" in step.op for step in session.profile(feeds)) == 1


def test_one_upstream_gradient_may_serve_slices_that_overlap():
    g = Builder()
    x = g.input("x", ("N",))
    y = x[1:] + x[:-1]
    values = np.round(8 * normal(100))
    result = Session(gradients(g.build(y=y * y), "y", "x")).run({"x": values})["x.grad"]
    np.testing.assert_array_equal(result, np.convolve(2 * (values[1:] + values[:-1]), [1, 1]))


def test_parts_that_are_repeated_shared_stacked_or_no_formulas():
    g = Builder()
    x, w = g.input("x", ("N", 32)), g.input("w", ("N", 32))
    twice, shared, early = x + 1, w * 2, x * w
    part = early - 3
    results = {
        "repeated": g.concat(twice, g.cumsum(x, axis=1), twice, axis=1),
        "shared": g.concat(shared, -x, axis=0),
        "stacked": g.concat((x - w)[:, None], (w - x * 2)[:, None], axis=1),
        "sooner": g.concat(g.cumsum(early, axis=1), part, axis=1),
    }
    session = Session(g.build(**results, kept=shared))
    a = np.round(8 * normal((50, 32)))
    b = a[::-1].copy()
    expected = {
        "repeated": np.hstack([a + 1, a.cumsum(1), a + 1]),
        "shared": np.vstack([b * 2, -a]),
        "stacked": np.stack([a - b, b - a * 2], 1),
        "sooner": np.hstack([(a * b).cumsum(1), a * b - 3]),
        "kept": b * 2,
    }
    for _ in range(RUNS_BEFORE_RECORDING + 2):
        np.testing.assert_equal(session.run({"x": a, "w": b}), expected)


def test_a_join_of_norms_copies_nothing_and_is_recorded(jobs):
    g = Builder()
    x, w = g.input("x", ("N", 64)), g.input("w", ("N", 32))
    y = g.concat(*(v - g.reduce_max(v, axes=1, keepdims=True) for v in (x, w)), axis=1)
    session, feeds = Session(g.build(y=y)), {"x": normal((200, 64)), "w": normal((200, 32))}
    expected = np.hstack([v - v.max(1, keepdims=True) for v in feeds.values()])
    np.testing.assert_array_equal(session.run(feeds)["y"], expected)
    assert len(jobs) == 2
    for _ in range(RUNS_BEFORE_RECORDING + 1):
        jobs.clear()
        np.testing.assert_array_equal(session.run(feeds)["y"], expected)
    assert not jobs


def test_a_join_keeps_channels_adjacent():
    op = opsreg.define(
        lambda x: ops.concat(x + 1, -x, axis=1), name="f", registry=opsreg.Registry()
    )
    x = normal((2, 9, 10, 16)).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(y := op(x), np.concatenate([x + 1, -x], 1))
    assert y.strides[1] == y.itemsize


def test_a_loss_that_drops_axes_twice_is_one_kernel():
    g = Builder()
    x = g.input("x", ("N", 30))
    session = Session(g.build(loss=-g.reduce_mean(g.reduce_sum(x * x, axes=1), axes=0)))
    feeds = {"x": np.full((8, 30), 2, np.float32)}
    assert session.run(feeds)["loss"] == -120
    steps = [step.op for step in session.profile(feeds) if step.op != "squeeze"]
    assert steps == ["multiply+sum+mean+neg"]
