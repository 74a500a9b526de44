"""Weights are held once, what follows the shapes is bounded, and a dropped op is freed."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opsreg
import opsreg.nd4j
from opsreg import Registry, TensorSpec, ops
from opsreg.core.caches import Cache
from opsreg.formula import tanh
from opsreg.graph import Builder, gradients
from tests.helpers import normal, slow
from tests.memory import kept_by

MB = 2**20
LAYERS = {
    "plain": lambda x, w: x @ w,
    "transposed by NumPy": lambda x, w: x @ w.T,
    "scaled by NumPy": lambda x, w: x @ (2 * w),
    "folded": lambda x, w: x @ (x.record("transpose", [w], {}) * 2),
}


@pytest.mark.parametrize("form", LAYERS)
def test_a_definition_holds_its_weights_once_for_all_shapes(registry, form):
    w, x, layer = normal((512, 512), "float32"), normal((40, 512), "float32", 1), LAYERS[form]
    op = opsreg.define(lambda x: layer(x, w), name="layer", registry=registry)

    def calls(sizes):
        for n in sizes:
            op(x[:n])
            opsreg.execute("layer_bp", x[:n], x[:n], registry=registry)

    calls([20])
    assert kept_by(lambda: calls(range(21, 27))) < w.nbytes
    expected = x @ {"plain": w, "transposed by NumPy": w.T, "scaled by NumPy": 2 * w}.get(
        form, 2 * w.T
    )
    np.testing.assert_allclose(op(x), expected, atol=1e-3)


def test_what_a_definition_makes_for_each_shape_is_bounded(registry):
    op = opsreg.define(lambda x: x * np.tri(len(x), dtype="f4"), name="masked", registry=registry)
    op(np.ones((699, 699), "f4"))
    assert kept_by(lambda: [op(np.ones((n, n), "f4")).size for n in range(700, 720)]) < 16 * MB


def test_a_session_keeps_a_bounded_part_of_that(registry, monkeypatch):
    monkeypatch.setattr("opsreg.graph.runtime.executor.CACHED_BYTES", 4 * MB)
    op = opsreg.define(lambda x: x * np.tri(len(x), dtype="f4"), name="masked", registry=registry)
    g = Builder(registry=registry)
    session = opsreg.Session(g.build(y=op(g.input("x", ("N", "N")))))
    sizes = range(700, 725)
    assert (
        kept_by(lambda: [len(session.run({"x": np.ones((n, n), "f4")})) for n in sizes]) < 25 * MB
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda n: opsreg.nd4j.execute("ismax", np.ones((n, 600), "f4")),
        lambda n: opsreg.nd4j.execute("invert_permutation", np.arange(300 * n)),
        lambda n: ops.matrix_band(np.ones((n + 400, n + 400), "f4"), lowest=0),
    ],
)
def test_built_in_ops_keep_no_array_for_each_shape(call):
    call(1000)
    assert kept_by(lambda: [len(call(n)) for n in range(1001, 1013)]) < 16 * MB


def test_an_entry_is_not_charged_for_weights():
    weights = [np.ones(MB) for _ in range(4)]
    cache = Cache(100, MB)
    for number in range(20):
        cache.add({number: (weights[number % 4], np.ones(8))}, source=weights)
    assert len(cache.entries) == 20


@pytest.mark.parametrize("period", [1, 2, 3])
def test_heavy_entries_are_noticed_after_many_light_ones(period):
    cache = Cache(1000, 2 * MB)
    for number in range(200):
        is_heavy = number >= 100 and number % period == 0
        cache.add({number: np.empty(MB if is_heavy else 8, "u1")})
        assert sum(x.nbytes for x in cache.entries.values()) < 12 * MB


def in_a_session(op, x):
    g = Builder(registry=op.home)
    graph = g.build(y=g.reduce_sum(op(g.input("x", ("N", x.shape[1])))))
    opsreg.Session(gradients(graph, "y", wrt=["x"])).run({"x": x})


USES = {
    "call": lambda op, x: op(x),
    "execute": lambda op, x: opsreg.execute(op, x),
    "gradient": lambda op, x: opsreg.execute(op.gradient, x, x, registry=op.home),
    "infer": lambda op, x: opsreg.infer(op, TensorSpec(("N", 64), "float32")),
    "kernel": lambda op, x: opsreg.register_kernel(op, abs, name="mine", registry=op.home),
    "session": in_a_session,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("is_replaced", [False, *slow(True)])
def test_a_dropped_op_is_freed(use, is_replaced):
    scope, w = Registry(), normal((64, 64), "float32")
    squash = opsreg.elementwise(lambda x: tanh(x), name="squash", registry=scope)
    op = opsreg.define(lambda x: ops.relu(squash(x @ w)), name="layer", registry=scope)
    USES[use](op, normal((40, 64), "float32"))
    watched = [weakref.ref(op), weakref.ref(squash)]
    if is_replaced:
        opsreg.define(lambda x: x, name="layer", registry=scope, replace=True)
        opsreg.elementwise(lambda x: x, name="squash", registry=scope, replace=True)
    else:
        scope = None
    op = squash = None
    gc.collect()
    assert [each() for each in watched] == [None, None]


def test_a_session_lets_go_of_the_buffers_of_a_burst():
    g, w = Builder(), np.eye(64, dtype="f4")
    session = opsreg.Session(g.build(y=g.reduce_sum(g.tanh(g.input("x", ("N", 64)) @ w) @ w)))
    large, small = ({"x": np.ones((n, 64), "f4")} for n in (8000, 2))
    together = threading.Barrier(3)
    session.run(large, hook=lambda *_: None)
    session.run(small)

    def burst_and_calm():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: session.run(large, hook=lambda *_: together.wait(20)), "abc"))
        for _ in range(20):
            session.run(small)

    assert kept_by(burst_and_calm) < MB
