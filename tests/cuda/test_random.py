"""Draws without a seed are made on the device, and are those that the CPU makes from the key."""

import numpy as np
import pytest

import opsreg
from opsreg.core.draws import drawing_from
from opsreg.graph import Builder

from .support import activity, assert_close, normal, upload


def with_key(call):
    return drawing_from(np.random.default_rng(5), call)


@pytest.mark.parametrize(
    ("op", "dtype", "attributes", "launches"),
    [
        ("dropout", "float32", {}, 1),
        ("dropout", "bfloat16", {}, 1),
        ("bernoulli", "float16", {"dtype": "uint8"}, 1),
        ("multinomial", "float32", {"sample_size": 9}, None),
    ],
)
def test_the_cpu_draws_the_same(op, dtype, attributes, launches):
    x = normal((30, 21), dtype)
    on_gpu = upload(x)
    expected = with_key(lambda: opsreg.execute(op, x, **attributes))
    assert_close(with_key(lambda: opsreg.execute(op, on_gpu, **attributes)), expected, slack=0)
    if launches:
        assert activity(lambda: opsreg.execute(op, on_gpu, **attributes)) == (launches, False)


@pytest.mark.parametrize("op", ["random_uniform", "random_normal"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_session_draws_in_one_launch(op, dtype):
    g = Builder()
    graph = g.build(y=g.op(op, np.array([7, 50]), dtype=dtype))
    session = opsreg.Session(graph, device="cuda")
    assert_close(with_key(session.run)["y"], with_key(opsreg.Session(graph).run)["y"], slack=4)
    assert activity(session.run) == (1, False)


def test_a_seed_gives_numpys_stream():
    x, kept = normal(300), np.random.RandomState(3).uniform(size=300) >= 0.5
    assert_close(opsreg.execute("dropout", upload(x), seed=3), (2 * x * kept, kept), slack=0)
    assert_close(opsreg.execute("dropout_bp", upload(x), upload(x), seed=3), 2 * x * kept, slack=0)
