import numpy as np
import pytest

from opsreg import OpError, execute
from tests.moving import draws

REDUCTIONS = ("add", "mul", "max", "min")


def test_scatter_elements_matches_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(least=1), spread=6)
        axis, shape = draw.axis(x.ndim), [draw.between(1, size) for size in x.shape]
        updates = draw.array(shape, x.dtype, spread=6)
        repeated = draw.indices(x.shape[axis], shape)
        options = {"opset": 18, "axis": axis, "reduction": draw.choice(*REDUCTIONS)}
        draw.compare("ScatterElements", x, repeated, updates, **options)
        op_type, opset = draw.choice(("Scatter", 9), ("ScatterElements", 11))
        distinct = draw.rng.random(shape).argsort(axis)
        draw.compare(op_type, x, distinct, updates, opset=opset, axis=axis)


def test_scatter_nd_matches_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(least=1), spread=6)
        depth, count = draw.between(1, x.ndim), draw.between(0, 6)
        indices = np.stack([draw.indices(size, [count]) for size in x.shape[:depth]], axis=-1)
        reduction = draw.choice(None, *REDUCTIONS)
        if reduction is None:
            indices = np.unique(indices % x.shape[:depth], axis=0)
        updates = draw.array([len(indices), *x.shape[depth:]], x.dtype, spread=6)
        draw.compare("ScatterND", x, indices, updates, opset=18, reduction=reduction)


@pytest.mark.parametrize("kernel", ["portable", "indexed"])
@pytest.mark.parametrize(
    ("reduction", "combine"),
    [("mul", np.prod), ("max", np.max), ("min", np.min), ("mean", np.mean)],
)
def test_each_element_combines_with_all_its_updates(kernel, reduction, combine):
    for draw in draws():
        x, updates = draw.rng.normal(size=6), draw.rng.normal(size=draw.between(1, 40))
        updates[0] = np.nan
        targets = draw.indices(5, updates.shape, negative=False)
        inputs = x, targets[:, None], updates
        y = execute("scatter_nd_update", *inputs, reduction=reduction, kernel=kernel)
        np.testing.assert_allclose(y, [combine([x[i], *updates[targets == i]]) for i in range(6)])


@pytest.mark.parametrize(
    ("dtype", "values", "mean"),
    [
        ("int8", [-1, -2], -2),
        ("int64", [2**63 - 1, 2**63 - 3], 2**63 - 2),
        ("uint64", [2**64 - 1, 2**64 - 2], 2**64 - 2),
        ("float16", [60000, 60000], 60000),
        ("float64", [1.5e308, 1.5e308], 1.5e308),
        ("float64", [5e-324, 5e-324], 5e-324),
    ],
)
def test_a_mean_is_rounded_down_and_does_not_overflow(dtype, values, mean):
    x, update = np.array(values, dtype)[:, None]
    assert execute("scatter_elements", x, [0], update, reduction="mean").tolist() == [mean]


@pytest.mark.parametrize("op", ["scatter_elements", "scatter_nd_update"])
def test_a_bad_index_leaves_out_untouched(op):
    x = np.zeros((2, 1))
    with pytest.raises(OpError, match="from -2 to 1, got 2"):
        execute(op, x, [[0], [2]], np.ones((2, 1)), out=x)
    assert not x.any()


@pytest.mark.parametrize("kernel", ["portable", "indexed"])
def test_empty_tuples_all_pick_the_whole_of_x(kernel):
    inputs = np.float32([4]), np.zeros((3, 0), int), np.float32([[1], [2], [5]])
    assert execute("scatter_nd_update", *inputs, reduction="mean", kernel=kernel) == 3


@pytest.mark.parametrize("kernel", ["portable", "indexed"])
def test_a_lone_update_is_applied_once(kernel):
    assert execute("scatter_elements", [5], [0], [-6], reduction="mul", kernel=kernel) == -30
