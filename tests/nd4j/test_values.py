"""The forms against NumPy and plain loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opsreg.nd4j import execute
from tests.helpers import assert_same, normal

X, Y = normal((2, 3, 4), "float64"), normal((2, 3, 4), "float64", 1)
M, V = X[0], X[0, 0]
INTS = np.array([5, -3, 96], np.int32)


def case(name, expected, *inputs, **lists):
    arguments = {f"{key}_args" if len(key) == 1 else key: x for key, x in lists.items()}
    return pytest.param(name, inputs, arguments, expected, id=name)


def placed(shape, index, values):
    y = np.zeros(shape)
    y[index] = values
    return y


CASES = [
    case("reshape", X.reshape(4, 6), X, i=[-102, 4, -1]),
    case("reshapeas", M.reshape(4, 3), M, M.T),
    case("tear", tuple(X[:, k] for k in range(3)), X, i=[0, 2]),
    case("flatten", np.r_[M.ravel("F"), V], M, V, i=[102]),
    case("meshgrid", tuple(np.meshgrid(V, M[:, 0])), V, M[:, 0]),
    case("split_v", (M[:, :1], M[:, 1:]), M, [1, -1], i=[1]),
    case("repeat", M.repeat([1, 0, 2], 0), M, i=[1, 0, 2, 0]),
    case("roll", np.roll(X, (1, -5), (0, 2)), X, [1, -5], [0, 2]),
    case("pad", np.pad(M, [(1, 3), (0, 2)], "symmetric"), M, [[1, 3], [0, 2]], i=[2]),
    case(
        "strided_slice",
        X[1, ..., None, ::-2],
        X,
        [1, 0, 0, 0],
        [0] * 4,
        [1, 1, 1, -2],
        i=[8, 2, 8, 4, 1],
    ),
    case(
        "strided_slice_bp",
        placed((3, 4), np.s_[1, ::2], V[:2]),
        M,
        V[:2],
        i=[0, 0, 0, 0, 1, 1, 0, 2, 4, 1, 2],
    ),
    case("reverse_bp", Y[:, ::-1], X, Y, i=[1]),
    case("select", np.array([X[0], Y[1]]), [True, False], X, Y),
    case("where_np", ([7, V[1], 8, V[3]],), [True, False, True, False], V, [7.0, 8]),
    case("choose", (M[abs(M) > 1], np.sum(abs(M) > 1)), M, i=[7], t=[1]),
    case("listdiff", ([5, 96], [0, 2]), INTS, [-3, 4]),
    case("argamax", abs(X).argmax(1), X, i=[1]),
    case("argamin", abs(X).reshape(2, 12).argmin(1), X, i=[1, 2]),
    case("reduce_stdev", X.std((0, 2), ddof=1, keepdims=True), X, i=[0, 2], t=[1, 1]),
    case("reduce_max_bp", [0, 5, 0], [1.0, 2, 2], 5.0),
    case("maximum_bp", ([3], [3]), [1.0], [1.0], [3.0]),
    case("elu_bp", [3], [0.0], [3.0], t=[0.5]),
    case("cumprod_bp", [1, 8, 0], [2.0, 0, 3], [1.0, 1, 1], i=[0, 0]),
    case("percentile", np.sort(M)[:, 1], M, i=[1], t=[50]),
    case("top_k", ([5, 96], [0, 2]), INTS, i=[2], b=[False]),
    case("confusion_matrix", [[0, 2], [0, 1]], [0, 0, 1], [1, 1, 1]),
    case("is_numeric_tensor", False, np.array([True])),
    case("unsorted_segment_max_bp", ([0, 7, 7], [0, 0, 0]), [1.0, 2, 2], [0, 0, 0], [7.0], i=[1]),
    case("unsorted_segment_max", [-127, 4], np.int8([4]), [1], i=[2]),
    case("scatter_upd", [3, 0], [0.0, 0], [0, 0, 0], [1.0, 2, 3]),
    case("scatter_update", [[8], [1]], [[1.0], [1]], [[3.0], [10]], i=[4, 1, 1, 2, 0, 0]),
    case("dynamic_stitch", [3, 0, 2], np.array([0, 2]), np.array(0), [1.0, 2], np.array(3.0)),
    case("reversemod", [-1, 2], [3.9, 5], [-7.5, 2.2]),
    case("mod_bp", ([2], [6]), [-7.0], [3.0], [2.0]),
    case("reversesubtract_bp", (-Y, Y.sum((0, 1))), X, V, Y),
    case("axpy", X + 3 * Y, X, Y, 3.0),
    case("mergeavg", (X + 2 * Y) / 3, X, Y, Y),
    case("mergeavg_bp", (Y / 2, Y / 2), X, X, Y),
    case("clipbyvalue", INTS.clip(0, 9), INTS, t=[0, 9]),
    case("clipbyavgnorm", V * 0.4 / np.linalg.norm(V), V, t=[0.1]),
    case("boolean_xor", [6], [5.5], [3.0]),
    case("cyclic_shift_bits", np.int8([-128, 3]), np.int8([1, -127]), [-1, 9]),
    case("bitcast", INTS.view(np.int16).reshape(3, 2), INTS, i=[8]),
    case("bitcast", M.astype("f4").view("f8")[:, 0], M.astype("f4")[:, :2], i=[6]),
    case("stop_gradient_bp", 0 * V, V, V),
    case("fill_as", [7, 7, 7], INTS, t=[7]),
    case("eye", np.broadcast_to(np.eye(2, 3), (4, 2, 3)), i=[-99, 2, 3, 4]),
    case("sequence_mask", [[1, 0, 0], [1, 1, 1]], [1, 3], np.array(2), i=[9]),
    case("compat_sparse_to_dense", [[9, 4], [9, 9]], [[0, 1]], [2, 2], [4], np.array(9)),
    case("solve_ls", np.linalg.solve(M @ M.T + np.eye(3), M @ Y[0].T), M.T, Y[0].T, t=[1]),
    case("diag", np.diag(V), V[None]),
    case("ada_grad_updater", ([0.3], [25]), [3.0], [16.0], t=[0.5, 0]),
    case("adjust_hue", [0, 0.5, 0], [0.5, 0, 0], t=[1 / 3]),
    case("non_max_suppression_overlaps", [1], [[1, 0.6], [0.6, 1]], [1.0, 2], i=[2]),
]


@pytest.mark.parametrize(("name", "inputs", "arguments", "expected"), CASES)
def test_a_call(name, inputs, arguments, expected):
    found = execute(name, *inputs, **arguments)
    pairs = zip(found, expected, strict=True) if type(expected) is tuple else [(found, expected)]
    for ours, theirs in pairs:
        assert ours.shape == np.shape(theirs)
        assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12)


def test_strings_go_to_coordinates_and_back():
    coordinates, pieces = execute("compat_string_split", ["a b", "c"], " ")
    assert (coordinates.tolist(), pieces.tolist()) == ([0, 0, 0, 1, 1, 0], ["a", "b", "c"])
    dense = execute("compat_sparse_to_dense", coordinates.reshape(3, 2), [2, 2], pieces)
    assert dense.tolist() == [["a", "b"], ["c", ""]]


@pytest.mark.parametrize(
    ("name", "inputs", "arguments", "mean", "variance"),
    [
        ("randomuniform", [], {"t_args": [2, 5]}, 3.5, 0.75),
        ("randomuniform", [], {"t_args": [2, 5], "i_args": [9]}, 3, 2 / 3),
        ("random_normal", [], {"t_args": [1, 2]}, 1, 4),
        ("random_bernoulli", [], {"t_args": [0.25]}, 0.25, 3 / 16),
        ("random_exponential", [], {"t_args": [4]}, 1 / 4, 1 / 16),
        ("random_gamma", [[3.0], [2.0]], {}, 1.5, 0.75),
        ("random_poisson", [[3.0]], {}, 3, 3),
    ],
)
def test_the_moments_of_a_distribution(name, inputs, arguments, mean, variance):
    y = execute(name, [40_000], *inputs, seed=1, **arguments)
    assert_allclose([y.mean(), y.var()], [mean, variance], rtol=0.05)


def test_random_choices():
    logits = np.array([[0, -np.inf], [-np.inf, 0], [-np.inf, -np.inf]])
    assert execute("random_multinomial", logits, 4).tolist() == [[0, 1]] * 4
    rows = np.arange(40).reshape(20, 2)
    shuffled = execute("random_shuffle", rows, seed=1).tolist()
    assert shuffled != rows.tolist() == sorted(shuffled)
    corners = {execute("random_crop", rows[:3], [2, 1], i_args=[s])[0, 0] for s in range(1, 40)}
    assert corners == {0, 1, 2, 3}


def test_dropout_and_its_gradients_keep_the_same_elements():
    ones, lists = np.ones((40, 5)), {"i_args": [7], "t_args": [0.25, 3]}
    y = execute("dropout", ones, [40, 1], **lists)
    assert set(y.sum(1)) == {0, 20} and 4 < (y[:, 0] > 0).sum() < 18
    assert_same(execute("dropout_bp", ones, ones, [40, 1], **lists), y)
    assert_same(execute("alpha_dropout_bp", ones, ones, [40, 1], **lists), y * 0.75)
