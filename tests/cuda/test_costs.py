"""What calls at realistic sizes ask of a GPU. Kernels are counted and not run."""

from functools import partial

import numpy as np
import pytest

import opsreg
from opsreg.graph import Builder

from .emulation import STATE
from .emulation.costs import cost_of, only_counting

pytestmark = pytest.mark.skipif(not STATE.installed, reason="the emulation does the counting")

TOKENS, IMAGES, LOGITS = (8, 512, 768), (32, 64, 56, 56), (64, 32000)
IDS = {"shape": (8, 512), "dtype": "int64"}
PADS = {"pads": (1, 1, 1, 1)}

# The op, its inputs, its attributes, and the most launches and waits.
CALLS = [
    ("dropout", [TOKENS], {}, 1, 0),
    ("bernoulli", [TOKENS], {}, 1, 0),
    ("cumsum", [TOKENS], {"axis": -1}, 1, 0),
    ("cumprod", [(2**24,)], {"reverse": True}, 2, 0),
    ("argmax", [TOKENS], {"axis": -1}, 1, 0),
    ("argmin", [TOKENS], {}, 2, 0),
    ("top_k", [LOGITS, np.array(50)], {}, 2, 0),
    ("concat", [IMAGES] * 4, {"axis": 1}, 1, 0),
    ("gather", [(30000, 768), IDS], {}, 1, 1),
    ("cross_bp", [(2**20, 3)] * 3, {}, 19, 0),
    ("trace_bp", [(4096, 32, 32), (4096,)], {}, 8, 1),
    ("matmul", [TOKENS, (768, 768)], {}, 1, 0),
    ("layer_norm_bp", [TOKENS, (768,), (768,), TOKENS], {}, 4, 0),
    ("max_pool", [IMAGES], {"kernel_shape": (3, 3), **PADS}, 1, 0),
    ("conv", [IMAGES, (64, 1, 3, 3)], {"group": 64, **PADS}, 1, 0),
]


@pytest.fixture(autouse=True)
def _only_counting():
    with only_counting():
        yield


def on_device(cupy, given):
    if isinstance(given, np.ndarray):
        return given
    return cupy.empty(**given) if isinstance(given, dict) else cupy.empty(given, "f4")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "launches", "waits"), CALLS, ids=[call[0] for call in CALLS]
)
def test_a_call(cupy, op, inputs, attributes, launches, waits):
    arrays = [on_device(cupy, given) for given in inputs]
    cost = cost_of(partial(opsreg.execute, op, *arrays, **attributes))
    assert 0 < cost.launches <= launches, cost.kernels
    assert (cost.waits, cost.uploads) == (waits, 0)
    assert op.endswith("_bp") or cost.scratch <= arrays[0].nbytes / 4


def test_the_count_sees_each_kind_of_cost(cupy):
    host = np.zeros(1000, "f4")
    cost = cost_of(lambda: (cupy.asarray(host) + cupy.zeros(1000, "f4")).get())
    assert (cost.launches, cost.waits, cost.uploads, cost.scratch) == (2, 1, 1, 3 * host.nbytes)


def test_a_decoding_step_copies_only_to_join_its_cache(cupy):
    g, weights = Builder(), np.ones((64, 64), "f4")
    x, outputs = g.gather(weights, g.input("token", (1, 1), "int64")), {}
    for layer in range(3):
        heads = g.transpose(g.reshape(x @ weights, [1, 1, 4, 16]), perm=(0, 2, 1, 3))
        keys = g.concat(g.input(f"past{layer}", (1, 4, "past", 16)), heads, axis=2)
        attended = g.softmax(heads @ g.transpose(keys, perm=(0, 1, 3, 2))) @ keys
        x, outputs[f"present{layer}"] = g.reshape(attended, [1, 1, 64]), keys
    session = opsreg.Session(g.build(y=x, **outputs))
    for past in (5, 6, 7):
        feeds = {f"past{layer}": cupy.empty((1, 4, past, 16), "f4") for layer in range(3)}
        cost = cost_of(partial(session.run, feeds | {"token": cupy.empty((1, 1), "i8")}))
        assert cost.kernels == {"cuBLAS": 9, "opsreg_lines": 3, "opsreg_indexed": 1 + 3}
        assert (cost.waits, cost.uploads) == (1, 0)
