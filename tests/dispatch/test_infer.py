"""Checks and output specs without data."""

import numpy as np
import pytest

import opsreg
from opsreg import Input, TensorSpec, infer
from tests.helpers import refused


def specs(*shapes):
    return [TensorSpec(shape, "float32") for shape in shapes]


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "expected"),
    [
        ("prelu", [("N", 3, "H", None), (3, 1, 1)], {"i_args": [2, 3]}, ("N", 3, "H", None)),
        ("prelu", [("N", "C"), (5,)], {}, ("N", "C")),
        ("crelu", [("N", 3)], {}, ("N", 6)),
        ("crelu", [(2, "C")], {}, (2, None)),
        ("matmul", [("B", 1, "M", 4), (3, "K", 5)], {}, ("B", 3, "M", 5)),
        ("matmul", [("A", 2, 4), ("B", 4, 5)], {}, (None, 2, 5)),
        ("softmax", [("N", "T")], {"axis": 0}, ("N", "T")),
        ("layer_norm", [("N", 8), (8,)], {}, ("N", 8)),
        ("lrelu_bp", [("N", 8), (4, None)], {}, ("N", 8)),
    ],
)
def test_named_and_unknown_dimensions(op, shapes, attributes, expected):
    assert infer(op, *specs(*shapes), **attributes) == TensorSpec(expected, "float32")


def test_several_outputs():
    x, alpha = specs(("N", 3), (3,))
    assert infer("prelu_bp", x, alpha, x) == (x, alpha)


@pytest.mark.parametrize(
    ("op", "shapes", "constraint"),
    [
        ("prelu", [("N", 3), (4,)], "alpha_size"),
        ("prelu", [("N", 3, "W"), (4,)], "alpha_size"),
        ("prelu", [("N",), ()], "x_rank"),
        ("prelu_broadcast", [("N", 3), ("M", 2)], "slope_broadcasts"),
        ("lrelu_bp", [("N", 3), ("N", 4)], "g_shape"),
    ],
)
def test_what_is_known_is_checked(op, shapes, constraint):
    with refused(f"{op}: ", f"[{constraint}]"):
        infer(op, *specs(*shapes))


@pytest.mark.parametrize(("slope", "dtype"), [(0.25, "float32"), (np.ones(1), "float64")])
def test_specs_mix_with_arrays_and_scalars_as_in_execute(slope, dtype):
    for x in (TensorSpec((2,), "float32"), np.ones(2, "float32")):
        assert infer("prelu_broadcast", x, slope) == TensorSpec((2,), dtype)


def test_a_rule_that_needs_contents(registry):
    op = opsreg.declare(
        "blank",
        inputs=[Input("shape", "int64", host=True)],
        infer=lambda shape: TensorSpec(shape.contents, "float32"),
        registry=registry,
    )
    for shape in ([2, 3], TensorSpec((2,), "int64", value=[2, 3])):
        assert infer(op, shape).shape == (2, 3)
    assert len({TensorSpec((1,), "int64", value=[size]) for size in (1, 1, 2)}) == 2
    with refused("blank: ", "contents"):
        infer(op, TensorSpec((2,), "int64"))


@pytest.mark.parametrize("shape", [(-1,), (2.0,), (True,), "NC", 3, None])
def test_a_bad_shape(shape):
    with refused("expected a shape"):
        TensorSpec(shape, "float32")


@pytest.mark.parametrize("dtype", [None, "float33", 3])
def test_a_bad_dtype(dtype):
    with refused("expected a dtype"):
        TensorSpec((), dtype)


def test_a_spec_has_one_form():
    assert {TensorSpec([np.int8(2)], ">f4"), TensorSpec((2,), np.float32)} == set(specs((2,)))
