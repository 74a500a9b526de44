"""Comparisons, selection, and logic on booleans and on bits. Inputs broadcast together."""

from typing import Any

import numpy as np

from opsreg.catalogue.elementwise.arithmetic import CONFLICT, PAIRS
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import (
    BOOL,
    EVERY_DTYPE,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    REALS,
    STRINGS,
    DTypes,
    as_dtypes,
    promote,
)
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import broadcast_shapes, inputs_broadcast
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("logic")

BOOLS = as_dtypes("bool")
_TIES = Sample(np.array([[1.0, 2.0, 3.0]]), np.array([[2.0], [3.0]]))
_SPECIALS = Sample(np.array([0.0, np.nan, np.inf, -np.inf, -2.5]))


def _booleans(x: TensorSpec, y: TensorSpec) -> TensorSpec:
    return TensorSpec(broadcast_shapes(x.shape, y.shape), BOOL)


def _broadcast_like_x(x: TensorSpec, y: TensorSpec) -> TensorSpec:
    return TensorSpec(broadcast_shapes(x.shape, y.shape), x.dtype)


def dtypes_agree(x: TensorSpec, y: TensorSpec) -> None:
    """y has the dtype of x, unless both are real numbers."""
    if x.dtype != y.dtype and not (x.dtype in REALS and y.dtype in REALS):
        raise Mismatch("y", f"dtype {x.dtype}, like x", y.dtype)


def same_dtype(x: TensorSpec, y: TensorSpec) -> None:
    """y has the dtype of x."""
    if x.dtype != y.dtype:
        raise Mismatch("y", f"dtype {x.dtype}, like x", y.dtype)


def _binary(
    name: str, doc: str, dtypes: DTypes, results: DTypes, *checks: Any, **rest: Any
) -> None:
    family.declare(
        name,
        doc,
        inputs=[Input("x", dtypes), Input("y", dtypes)],
        outputs=[Output("z", results)],
        constraints=[inputs_broadcast("x", "y"), *checks],
        infer=_booleans if results == BOOLS else _broadcast_like_x,
        along=(),
        **rest,
    )


for name, doc in {
    "equals": "x == y. NaN equals nothing.",
    "not_equals": "x != y. NaN differs from everything.",
}.items():
    unlike = Sample(np.array([True]), np.array([1]), violates="dtypes_agree")
    _binary(
        name, doc, REALS + BOOLS + STRINGS, BOOLS, dtypes_agree, samples=[*PAIRS, _TIES, unlike]
    )

for name, sign in {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}.items():
    _binary(name, f"x {sign} y. False where either is NaN.", REALS, BOOLS, samples=[*PAIRS, _TIES])

for name, doc in {
    "and": "both x and y are",
    "or": "x or y is, or both are",
    "xor": "one of x and y is, but not both",
}.items():
    unlike = Sample(np.array([1], np.int8), np.array([1], np.uint8), violates="same_dtype")
    _binary(f"boolean_{name}", f"True where {doc}.", BOOLS, BOOLS, samples=PAIRS)
    _binary(
        f"bitwise_{name}",
        f"A bit is 1 where that of {doc}.",
        INTEGERS,
        INTEGERS,
        same_dtype,
        samples=[*PAIRS, unlike],
    )

for name, doc in {
    "shift_bits": "x << y, in the dtype of x. Bits that leave it are lost.",
    "rshift_bits": "x >> y, in the dtype of x. The sign bit is copied in.",
}.items():
    _binary(
        name,
        f"{doc} A negative y, like one of the dtype's width or more, shifts every bit out.",
        INTEGERS,
        INTEGERS,
        samples=[Sample((3, 1), np.array([0, 1, 7, 8, 31, 64, -1])), Sample((), ()), CONFLICT],
    )

family.declare(
    "boolean_not",
    "True where x is false.",
    inputs=[Input("x", BOOLS)],
    outputs=[Output("y", BOOLS, overwrites="x")],
    along=(),
    samples=[Sample((2, 5))],
)

family.declare(
    "toggle_bits",
    "~x: every bit inverted.",
    inputs=[Input("x", INTEGERS)],
    outputs=[Output("y", INTEGERS, overwrites="x")],
    synonyms=["bitwise_not"],
    along=(),
    samples=[Sample((2, 5))],
)

family.declare(
    "isnan",
    "True where x is NaN.",
    inputs=[Input("x", FLOATS + NARROW_FLOATS)],
    outputs=[Output("y", BOOLS)],
    infer=lambda x: TensorSpec(x.shape, BOOL),
    along=(),
    samples=[Sample((2, 3)), _SPECIALS],
)

family.declare(
    "isinf",
    "True where x is infinite.",
    inputs=[Input("x", FLOATS + NARROW_FLOATS)],
    outputs=[Output("y", BOOLS)],
    attributes=[
        Attribute("negative", "bool", True, "Whether minus infinity counts."),
        Attribute("positive", "bool", True, "Whether plus infinity counts."),
    ],
    infer=lambda x: TensorSpec(x.shape, BOOL),
    along=(),
    samples=[
        _SPECIALS,
        Sample(*_SPECIALS.inputs, negative=False),
        Sample(*_SPECIALS.inputs, positive=False),
    ],
)


def _selected(condition: TensorSpec, x: TensorSpec, y: TensorSpec) -> TensorSpec:
    dtype = x.dtype if x.dtype == y.dtype else promote(x.dtype, y.dtype)
    return TensorSpec(broadcast_shapes(condition.shape, x.shape, y.shape), dtype)


_CONDITION = np.array([[True, False, True], [False, False, True]])

family.declare(
    "select",
    "x where the condition is true, else y. The other side's NaN or infinity does not leak in.",
    inputs=[Input("condition", BOOLS), Input("x", EVERY_DTYPE), Input("y", EVERY_DTYPE)],
    outputs=[Output("z", EVERY_DTYPE)],
    constraints=[inputs_broadcast("condition", "x", "y"), dtypes_agree],
    infer=_selected,
    gradient=True,
    synonyms=["where"],
    along=(),
    samples=[
        Sample(_CONDITION, (2, 3), (2, 3)),
        Sample(_CONDITION, (4, 1, 3), ()),
        Sample(np.array(False), (2, 1), (3,)),
        Sample(_CONDITION, (2,), (), violates="inputs_broadcast"),
        Sample(_CONDITION, _CONDITION, np.array(1), violates="dtypes_agree"),
    ],
)
