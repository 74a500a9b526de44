import math

import numpy as np
import pytest

from opsreg import TensorSpec, execute, infer
from tests.moving import draws, floats, ints
from tests.onnx.support import one_node, run

NAMES = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("name", NAMES)
def test_reductions_match_onnxruntime(name):
    for draw in draws():
        opset = draw.choice(7, 11, 13, 18)
        dtypes = ["float32"] if "Log" in name or name == "Prod" else ["float32", "int32"]
        x = draw.array(draw.shape(least=1), *dtypes, spread=6)
        x = abs(x) + 1 if name == "LogSum" else x
        axes = draw.choice(None, *[draw.axes(x.ndim, opset >= 11)] * 3)
        options = {"opset": opset, "keepdims": draw.between(0, 1)}
        if opset < (13 if name == "Sum" else 18):
            draw.compare(f"Reduce{name}", x, axes=axes, **options)
        else:
            given = ints(axes) if axes else draw.choice(None, ints([]))
            draw.compare(f"Reduce{name}", x, given, **options)


def test_argmax_argmin_and_hardmax_match_onnxruntime():
    for draw in draws():
        x, opset = draw.array(draw.shape(least=1), "float32", spread=2), draw.choice(11, 12, 13)
        options = {"opset": opset, "axis": draw.axis(x.ndim)}
        draw.compare("Hardmax", x, **options)
        options["select_last_index"] = draw.between(0, 1) if opset > 11 else None
        draw.compare(draw.choice("ArgMax", "ArgMin"), x, keepdims=draw.between(0, 1), **options)


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize(("name", "expected"), [("Sum", -3), ("L2", 3), ("SumSquare", 9)])
def test_empty_axes_can_leave_only_the_elementwise_steps(name, expected, constants):
    inputs = np.float32([[-3, -3]]), ints([])
    model = one_node(f"Reduce{name}", *inputs, constants=constants, noop_with_empty_axes=1)
    assert run(model, *inputs)[0].tolist() == [[expected, expected]]


@pytest.mark.parametrize(
    ("name", "dtype", "values", "expected"),
    [
        ("sum", "float16", [1] * 5000, 5000),
        ("sum", "float32", [1e8, 1, -1e8], 1),
        ("sum", "int64", [2**62, 1], 2**62 + 1),
        ("sum", "int8", [127, 1], -128),
        ("mean", "float32", [2.0**127] * 2, 2.0**127),
        ("mean", "float32", [], NAN),
        ("mean", "int8", [-128, -127], -127),
        ("mean", "int64", [2**63 - 1, 2**63 - 3], 2**63 - 2),
        ("mean", "uint64", [2**64 - 1, 2**64 - 2], 2**64 - 2),
        ("prod", "float16", [2**10, 2**10, 2**-10], 2**10),
        ("prod", "float32", [], 1),
        ("max", "float32", [1, NAN, 2], NAN),
        ("max", "float16", [], -INF),
        ("max", "bool", [], False),
        ("min", "float64", [1, NAN, 0], NAN),
        ("min", "uint64", [], 2**64 - 1),
        ("norm2", "float32", [3 * 2.0**100, 4 * 2.0**100], 5 * 2.0**100),
        ("norm2", "float64", [3 * 2.0**600, 4 * 2.0**600], 5 * 2.0**600),
        ("norm2", "float64", [3 * 2.0**-600, 4 * 2.0**-600], 5 * 2.0**-600),
        ("norm2", "float64", [INF, 1], INF),
        ("norm2", "int32", [300000, 400000], 500000),
        ("logsumexp", "float64", [1000, -1000], 1000),
        ("logsumexp", "float64", [0, -100], math.exp(-100)),
        ("logsumexp", "float32", [-INF, -INF], -INF),
        ("logsumexp", "float32", [INF, INF, 0], INF),
        ("logsumexp", "float32", [INF, NAN], NAN),
        ("logsumexp", "float32", [], -INF),
    ],
)
def test_extreme_values(name, dtype, values, expected):
    """Down a column, where NumPy does not sum in pairs."""
    y = execute(f"reduce_{name}", np.array([values, values], dtype).T.copy(), axes=0)
    assert y.dtype == dtype
    assert y.tolist() == pytest.approx([expected] * 2, rel=0, abs=0, nan_ok=True)


@pytest.mark.parametrize(
    ("name", "x", "slopes"),
    [
        ("max", [3, 1, 3], [0.5, 0, 0.5]),
        ("min", [3, NAN, 1], [0, 1, 0]),
        ("prod", [2, 0, 3], [0, 6, 0]),
        ("prod", [0, 0, 3], [0, 0, 0]),
        ("norm1", [-2, 0, 2], [-1, 0, 1]),
        ("norm2", [0, 0], [0, 0]),
        ("logsumexp", [1000, 1000, -INF], [0.5, 0.5, 0]),
    ],
)
def test_gradients_at_ties_and_zeros(name, x, slopes):
    assert execute(f"reduce_{name}_bp", np.float32(x), np.float32(1)).tolist() == slopes


def test_nan_is_the_maximum_and_the_minimum():
    x = np.float32([1, NAN, 5, NAN, 0])
    assert [execute(op, x, last=last) for op in ("argmax", "argmin") for last in (False, True)] == [
        1,
        3,
    ] * 2


def test_named_sizes_are_followed():
    x = floats("N", "T", 8)
    assert infer("reduce_sum", x, axes=1).shape == ("N", 8)
    assert infer("reduce_max", x, axes=-1, keepdims=True).shape == ("N", "T", 1)
    assert infer("reduce_mean", x, TensorSpec((2,), "int64")).shape == (None,)


def test_the_gradient_of_a_product_carries_across_the_pieces_of_a_long_row():
    x = np.ones(1_200_000)
    x[[3, 600_000, -2]] = 2, 3, 5
    np.testing.assert_array_equal(execute("reduce_prod_bp", x, None, np.array(1.0)), 30 / x)
