"""Writing into the caller's arrays."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opsreg
from opsreg import execute
from tests.helpers import assert_same, normal, on_both_kernels, refused


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("out", "words"),
    [
        (np.zeros((1, 3)), ["shape (3, 1)", "shape (1, 3)"]),
        (np.zeros((2, 3, 1)), ["shape (3, 1)", "shape (2, 3, 1)"]),
        (np.zeros((3, 1), "float32"), ["float64", "float32"]),
        (np.zeros((3, 1), np.dtypes.StringDType()), ["float64", "String"]),
        (read_only(np.zeros((3, 1))), ["read-only"]),
        (as_strided(np.zeros(1), (3, 1), (0, 8)), ["broadcast"]),
        (as_strided(np.zeros(3), (3, 1), (4, 8)), ["overlapping"]),
        ((np.zeros((3, 1)), np.zeros((3, 1))), ["got 2"]),
        (0.0, ["an array", "float"]),
    ],
)
@pytest.mark.parametrize("op", ["softmax", "relu"])
def test_a_bad_out_is_refused_and_left_alone(op, out, words):
    with refused(f"{op}: out: ", *words):
        execute(op, np.ones((3, 1)), out=out)
    assert np.count_nonzero(out) == 0


def test_no_output_is_written_if_a_later_one_is_bad():
    x, dx = -np.ones((2, 3)), np.zeros((2, 3))
    for dalpha, cause in [(np.zeros(2), "shape (3,)"), (dx[0], "overlap")]:
        with refused("prelu_bp: out", cause):
            execute("prelu_bp", x, np.ones(3), x, out=(dx, dalpha))
        assert not dx.any()


@on_both_kernels
def test_a_read_only_input_is_only_read(kernel):
    x = read_only(np.array([-1.0, 2]))
    with refused("read-only"):
        execute("relu", x, out=x, kernel=kernel)
    assert (execute("relu", x, kernel=kernel).tolist(), x.tolist()) == ([0, 2], [-1, 2])


@on_both_kernels
@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a[:-1], a[1:]),
        lambda a: (a[1:], a[:-1]),
        lambda a: (a, a.T),
        lambda a: (a, a[::-1]),
        lambda a: (np.broadcast_to(a[0], a.shape), a),
    ],
)
def test_an_out_that_overlaps_its_input(views, kernel):
    x, out = views(normal((70, 70)))
    expected = np.where(x < 0, 2 * x, x)
    assert_same(execute("lrelu", x, alpha=2, out=out, kernel=kernel), expected)


@on_both_kernels
def test_an_out_that_is_one_input_and_overlaps_another(kernel, registry):
    opsreg.elementwise(lambda a, b: a - b, name="difference", registry=registry)
    x = np.array([[1.0, 2], [3, 4]])
    execute("difference", x, x.T, out=x, kernel=kernel, registry=registry)
    assert x.tolist() == [[0, -1], [1, 0]]


@on_both_kernels
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_input_and_out_in_different_orders(orders, kernel):
    x = np.array(np.log([[1, 3], [4, 1]]), order=orders[0])
    y = execute("softmax", x, out=np.zeros((2, 2), order=orders[1]), kernel=kernel)
    np.testing.assert_allclose(y, [[0.25, 0.75], [0.8, 0.2]], rtol=1e-15)


def test_matmul_into_a_column():
    buffer = np.zeros((2, 3))
    execute("matmul", [[1, 2], [3, 4.0]], [[1.0], [1]], out=buffer[:, 1:2])
    assert buffer.tolist() == [[0, 3, 0], [0, 7, 0]]


@pytest.mark.parametrize(("beta", "expected"), [(0, [[7, 10], [15, 22]]), (2, [[9, 14], [21, 30]])])
def test_matmul_over_its_own_input(beta, expected):
    x = np.array([[1.0, 2], [3, 4]])
    assert execute("matmul", x, x, beta=beta, out=x).tolist() == expected


def test_beta_needs_out():
    with refused("matmul: out", "beta"):
        execute("matmul", [1.0], [1.0], beta=1)


def test_outputs_that_swap_their_inputs(registry):
    parts = {"inputs": ["a", "b"], "outputs": [opsreg.Output(n * 2, overwrites=n) for n in "ab"]}
    opsreg.declare(
        "swap", infer=lambda a, b: (b, a), kernel=lambda a, b: (b, a), registry=registry, **parts
    )
    a, b = np.zeros(1), np.ones(1)
    execute("swap", a, b, out=(a, b), registry=registry)
    assert (a[0], b[0]) == (1, 0)
