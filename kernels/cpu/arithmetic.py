"""Evaluates expressions on vectors."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from opsreg.core.dtypes import FLOAT32, FLOAT64, DType
from opsreg.formula.expr import Expr, evaluate, input_at

from ..common.approximations import lower
from .blocks import stored_as
from .code import F32, I32, Value

_DIGITS = {FLOAT32: 23, FLOAT64: 52}


def _dtype_of(x: Value) -> DType:
    return FLOAT32 if x.element == F32 else FLOAT64


def _to_exponent(x: Value) -> Value:
    shifted: Value = x.bits() << _DIGITS[_dtype_of(x)]
    return shifted.cast("bitcast", x.element)


def _exponent_bits(x: Value) -> Value:
    dtype = _dtype_of(x)
    root_half = int(np.array(math.sqrt(0.5), dtype).view(f"i{dtype.itemsize}"))
    exponent: Value = (x.bits() - root_half) >> _DIGITS[dtype]
    return exponent


def _mantissa(x: Value) -> Value:
    bits: Value = x.bits() - (_exponent_bits(x) << _DIGITS[_dtype_of(x)])
    return bits.cast("bitcast", x.element)


def _intrinsic(name: str, *args: Value) -> Value:
    return args[0].code.math(name, *args)


def _from_c_library(name: str, x: Value) -> Value:
    if not x.lanes:
        return x.code.call(name, x.element, x)
    result = ir.Constant(x.ir.type, None)
    for lane in range(x.lanes):
        one = x.code.call(name, x.element, x.lane(lane))
        result = x.code.builder.insert_element(result, one.ir, I32(lane))
    return Value(x.code, result)


_PRIMITIVES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "where": Value.select,
    "absolute": partial(_intrinsic, "fabs"),
    "sqrt": partial(_intrinsic, "sqrt"),
    "fma": partial(_intrinsic, "fma"),
    "copysign": partial(_intrinsic, "copysign"),
    "to_exponent": _to_exponent,
    "exponent": lambda x: _exponent_bits(x).cast("trunc", I32).cast("sitofp", x.element),
    "mantissa": _mantissa,
    "erf": partial(_from_c_library, "erf"),
    "erfc": partial(_from_c_library, "erfc"),
}


def computed(
    expressions: Sequence[Expr], inputs: Sequence[Value], scalars: Sequence[Value] = ()
) -> tuple[Value, ...]:
    """The expressions' values. The inputs and scalars are all of the precision to compute in."""
    code, dtype = inputs[0].code, _dtype_of(inputs[0])

    def step(expr: Expr, args: list[Value]) -> Value:
        if expr.kind == "constant":
            with np.errstate(over="ignore"):
                return code.constant(float(dtype.type(expr.value)), stored_as(dtype))
        if not args:
            value: Value = (inputs if expr.kind == "input" else scalars)[expr.value]
            return value
        return _PRIMITIVES[expr.kind](*args)

    return evaluate(lower(expressions, dtype), step)


def applied(function: Callable[[Expr], Expr], x: Value) -> Value:
    """A formula of one input, such as `exp`, on a value."""
    return computed([function(input_at(0))], [x])[0]
