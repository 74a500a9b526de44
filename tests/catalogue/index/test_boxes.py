"""Portable kernels work a box at a time. That bounds their memory, and changes no result."""

import tracemalloc

import numpy as np
import pytest
from opsreg.kernels.portable import pieces
from opsreg.kernels.portable.index import indexing
from opsreg.kernels.portable.reduce import sorting

import opsreg
from opsreg.core.opdef import as_tuple
from tests.moving import ints

FAMILIES = "indexing scatter scans sorting creation rearrangement slicing resize sampling detection"
OPS = [
    op
    for op in opsreg.list_ops()
    if op.family in FAMILIES.split() and op.samples and not op.gradient_of
]


def _limit_scratch(monkeypatch, limit):
    for module in (pieces, indexing, sorting):
        monkeypatch.setattr(module, "SCRATCH_BYTES", limit)


def _both_ways(op, inputs, attributes, kernel="portable"):
    """The forward call and its gradient, each as (name, inputs)."""
    yield op.name, inputs
    if op.gradient:
        outputs = as_tuple(opsreg.execute(op, *inputs, kernel=kernel, **attributes))
        covered = outputs if op.outputs[0].variadic else outputs[:1]
        if covered[0].dtype.kind == "f":
            yield op.gradient, [*inputs, *(np.cos(y.clip(-9, 9))[...] for y in covered)]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_small_boxes_give_the_same_results(op, monkeypatch):
    rng = np.random.default_rng(0)
    for sample in (each for each in op.samples if not each.violates):
        given = [rng.normal(size=x) if isinstance(x, tuple) else x for x in sample.inputs]
        for name, inputs in list(_both_ways(op, given, sample.attributes)):
            expected = as_tuple(opsreg.execute(name, *inputs, **sample.attributes))
            for limit in (40, 700):
                with monkeypatch.context() as patch:
                    _limit_scratch(patch, limit)
                    results = as_tuple(opsreg.execute(name, *inputs, **sample.attributes))
                for result, wanted in zip(results, expected, strict=True):
                    np.testing.assert_allclose(result, wanted, rtol=1e-12, atol=1e-13, strict=True)


def test_a_large_formula_broadcasts_across_its_boxes():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 1, 700)), rng.normal(size=(800, 1))
    result = opsreg.execute("select", x > 0, x.astype("float32"), y, kernel="portable")
    np.testing.assert_array_equal(result, np.where(x > 0, x.astype("float32"), y), strict=True)


def _large_calls(dtype):
    """Narrow indices and long lines, beside which wide temporaries stand out most."""
    rng, n = np.random.default_rng(0), 2**18

    def data(*shape):
        return (rng.random(shape) * 4).astype(dtype)

    def small(*shape):
        return rng.integers(0, 4, shape, np.int8)

    yield "gather", [data(4), small(n)], {}
    yield "gather", [data(4, n // 4), small(8)], {}
    yield "gather_elements", [data(4, n // 4), small(4, n // 4)], {}
    yield "gather_nd", [data(4, 4), small(n, 2)], {}
    yield "compress", [data(n), small(n) > 0], {}
    for reduction in ("none", "add", "mean"):
        yield "scatter_elements", [data(n), small(64), data(64)], {"reduction": reduction}
        yield "scatter_nd_update", [data(4, 2), small(n, 1), data(n, 2)], {"reduction": reduction}
    yield "scatter_nd_update", [data(4, n), small(2, 1), data(2, n)], {"reduction": "mul"}
    yield "scatter_nd_update", [data(4, n), small(2, 1), data(2, n)], {"reduction": "max"}
    yield "cumsum", [data(n), None], {}
    yield "cumprod", [data(n), None], {"reverse": True}
    yield "top_k", [data(n), ints(5)], {}
    yield "top_k", [data(512, 512), ints(500)], {"axis": 0}
    yield "unique_all", [data(n)], {}
    yield "reverse_sequence", [data(n, 1), ints([n])], {}
    yield "one_hot", [small(n), ints(1), data(2)], {}
    yield "pad", [data(512, 512), ints([1, 2, 3, 4]), data(), None], {}
    yield "pad", [data(512, 512), ints([1, 2, 3, 4]), None, None], {"mode": "reflect"}
    yield "pad", [data(8), ints([n, 0]), None, None], {"mode": "wrap"}
    yield "tile", [data(8), ints([n // 8])], {}
    yield "resize", [data(512, 512), ints([600, 400]), None, None], {"mode": "cubic"}
    yield "resize", [data(n), ints([n + 5]), None, None], {"mode": "linear"}
    yield (
        "resize",
        [data(512, 512), ints([9, 9]), None, None],
        {"mode": "linear", "antialias": True},
    )
    yield "grid_sample", [data(1, 1, 512, 512), data(1, 99, 99, 2).astype("f2")], {"mode": "cubic"}
    if dtype == "float16":
        yield "logcumsumexp", [data(n)], {}
        yield "affine_grid", [data(1, 2, 3), ints([1, 1, 512, 256])], {}
        yield (
            "deform_conv",
            [data(1, 32, 40, 40), data(1, 32, 3, 3), data(1, 18, 38, 38), None, None],
            {},
        )
        box = np.array([[0, 0, 99, 99]], dtype)
        yield "roi_align", [data(1, 16, 99, 99), box, ints([0])], {"mode": "max"}
        yield "max_roi_pool", [data(1, 16, 99, 99), np.c_[box[:, 0], box]], {}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_scratch_memory_follows_the_operands(dtype, monkeypatch):
    """The promise is four times the operands plus twice the scratch limit, here scaled down."""
    _limit_scratch(monkeypatch, 2**18)
    too_large = []
    for op, given, attributes in _large_calls(dtype):
        for name, inputs in _both_ways(opsreg.get_op(op), given, attributes):
            opsreg.execute(name, *inputs, kernel="portable", **attributes)  # traces its formula
            tracemalloc.start()
            results = as_tuple(opsreg.execute(name, *inputs, kernel="portable", **attributes))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            allowed = 4 * sum(x.nbytes for x in (*inputs, *results) if x is not None) + 2**19
            if peak > allowed:
                too_large.append((name, attributes, peak, allowed))
    assert not too_large, "\n".join(map(str, too_large))
