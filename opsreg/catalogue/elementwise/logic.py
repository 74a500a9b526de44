"""Comparisons, selection, and logic on booleans and on bits. Inputs broadcast together."""

import math
from typing import Any

import numpy as np

from opsreg import formula as f
from opsreg.catalogue.elementwise.arithmetic import PAIRS
from opsreg.core.dtypes import (
    BOOL,
    EVERY_DTYPE,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    NUMBERS,
    REALS,
    STRINGS,
    as_dtypes,
    promote,
)
from opsreg.core.kernel import Call
from opsreg.core.rules import broadcast_shapes
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec
from opsreg.formula.expr import Expr

family = Family("logic")

BOOLS = as_dtypes("bool")
_TIES = Sample(np.array([[1.0, 2.0, 3.0]]), np.array([[2.0], [3.0]]))
_SPECIALS = Sample(np.array([0.0, np.nan, np.inf, -np.inf, -2.5]))


def dtypes_agree(x: TensorSpec, y: TensorSpec) -> None:
    """y has the dtype of x, unless both are real numbers."""
    if x.dtype != y.dtype and not (x.dtype in REALS and y.dtype in REALS):
        raise Mismatch("y", f"dtype {x.dtype}, like x", y.dtype)


def _share_a_dtype(call: Call) -> bool:
    """Whether one dtype that a formula computes in holds both x and y."""
    x, y = (spec.dtype for spec in call.inputs[-2:])
    are_numbers = x in NUMBERS and y in NUMBERS
    return are_numbers and (x in FLOATS) == (y in FLOATS) == (promote(x, y) in FLOATS)


def _compared(x: TensorSpec, y: TensorSpec) -> TensorSpec:
    return TensorSpec(broadcast_shapes(x.shape, y.shape), BOOL)


_A_TEST: Any = {"outputs": [Output("z", BOOLS)], "infer": _compared, "covers": _share_a_dtype}
_UNLIKE = Sample(np.array([True]), np.array([1]), violates="dtypes_agree")
_equality = family.elementwise(
    dtypes=NUMBERS + STRINGS,
    constraints=[dtypes_agree],
    samples=[*PAIRS, _TIES, _UNLIKE],
    **_A_TEST,
)
_ordering = family.elementwise(dtypes=REALS, samples=[*PAIRS, _TIES], **_A_TEST)
_on_booleans = family.elementwise(dtypes=BOOLS, samples=PAIRS, **_A_TEST)


@_equality
def equals(x: Expr, y: Expr) -> Expr:
    """x == y. NaN equals nothing."""
    return f.cast(x == y, BOOL)


@_equality
def not_equals(x: Expr, y: Expr) -> Expr:
    """x != y. NaN differs from everything."""
    return f.cast(x != y, BOOL)


@_ordering
def less(x: Expr, y: Expr) -> Expr:
    """x < y. False where either is NaN."""
    return f.cast(x < y, BOOL)


@_ordering
def less_equal(x: Expr, y: Expr) -> Expr:
    """x <= y. False where either is NaN."""
    return f.cast(x <= y, BOOL)


@_ordering
def greater(x: Expr, y: Expr) -> Expr:
    """x > y. False where either is NaN."""
    return f.cast(x > y, BOOL)


@_ordering
def greater_equal(x: Expr, y: Expr) -> Expr:
    """x >= y. False where either is NaN."""
    return f.cast(x >= y, BOOL)


@_on_booleans
def boolean_and(x: Expr, y: Expr) -> Expr:
    """True where both x and y are."""
    return f.cast(x & y, BOOL)


@_on_booleans
def boolean_or(x: Expr, y: Expr) -> Expr:
    """True where x or y is, or both are."""
    return f.cast(x | y, BOOL)


@_on_booleans
def boolean_xor(x: Expr, y: Expr) -> Expr:
    """True where one of x and y is, but not both."""
    return f.cast(x ^ y, BOOL)


for function, doc in {
    f.bitwise_and: "both x and y are",
    f.bitwise_or: "x or y is, or both are",
    f.bitwise_xor: "one of x and y is, but not both",
}.items():
    family.elementwise(
        function,
        doc=f"A bit is 1 where that of {doc}.",
        dtypes=INTEGERS,
        outputs=[Output("z", INTEGERS)],
        dtype_of={"y": "x", "z": "x"},
        samples=PAIRS,
    )

for name, doc in {
    "shift_bits": "x << y, in the dtype of x. Bits that leave it are lost.",
    "rshift_bits": "x >> y, in the dtype of x. The sign bit is copied in.",
}.items():
    family.declare(
        name,
        f"{doc} A negative y, like one of the dtype's width or more, shifts every bit out.",
        inputs=[Input("x", INTEGERS), Input("y", INTEGERS)],
        outputs=["z"],
        shapes={"x": "*#shape", "y": "*#shape", "z": "*shape"},
        dtype_of={"z": "x"},
        along=(),
        samples=[Sample((3, 1), np.array([0, 1, 7, 8, 31, 64, -1])), Sample((), ())],
    )


@family.elementwise(dtypes=BOOLS, samples=[Sample((2, 5))])
def boolean_not(x: Expr) -> Expr:
    """True where x is false."""
    return f.cast(~x, BOOL)


@family.elementwise(dtypes=INTEGERS, synonyms=["bitwise_not"], samples=[Sample((2, 5))])
def toggle_bits(x: Expr) -> Expr:
    """~x: every bit inverted."""
    return f.bitwise_xor(x, -1)


_A_TEST_OF_FLOATS: Any = {
    "dtypes": FLOATS + NARROW_FLOATS,
    "outputs": [Output("y", BOOLS)],
    "covers": lambda call: call.inputs[0].dtype in FLOATS,
    "infer": lambda x: TensorSpec(x.shape, BOOL),
}


@family.elementwise(samples=[Sample((2, 3)), _SPECIALS], **_A_TEST_OF_FLOATS)
def isnan(x: Expr) -> Expr:
    """True where x is NaN."""
    return f.cast(x != x, BOOL)


@family.elementwise(
    attributes=[
        Attribute("negative", "bool", True, "Whether minus infinity counts."),
        Attribute("positive", "bool", True, "Whether plus infinity counts."),
    ],
    samples=[
        _SPECIALS,
        Sample(*_SPECIALS.inputs, negative=False),
        Sample(*_SPECIALS.inputs, positive=False),
    ],
    **_A_TEST_OF_FLOATS,
)
def isinf(x: Expr, *, negative: bool, positive: bool) -> Expr:
    """True where x is infinite."""
    return f.cast((x == -math.inf) & negative | (x == math.inf) & positive, BOOL)


def _selected(condition: TensorSpec, x: TensorSpec, y: TensorSpec) -> TensorSpec:
    dtype = x.dtype if x.dtype == y.dtype else promote(x.dtype, y.dtype)
    return TensorSpec(broadcast_shapes(condition.shape, x.shape, y.shape), dtype)


_CONDITION = np.array([[True, False, True], [False, False, True]])


@family.elementwise(
    inputs=[Input("condition", BOOLS), Input("x", EVERY_DTYPE), Input("y", EVERY_DTYPE)],
    outputs=[Output("z", EVERY_DTYPE)],
    dtype_of={"z": "x y"},
    constraints=[dtypes_agree],
    infer=_selected,
    covers=_share_a_dtype,
    synonyms=["where"],
    samples=[
        Sample(_CONDITION, (2, 3), (2, 3)),
        Sample(_CONDITION, (4, 1, 3), ()),
        Sample(np.array(False), (2, 1), (3,)),
        Sample(_CONDITION, _CONDITION, np.array(1), violates="dtypes_agree"),
    ],
)
def select(condition: Expr, x: Expr, y: Expr) -> Expr:
    """x where the condition is true, else y. The other side's NaN or infinity does not leak in."""
    return f.where(condition, x, y)
