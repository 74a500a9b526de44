"""Prints expressions as one CUDA C++ function."""

import math
from collections.abc import Sequence

import numpy as np

from opsreg.core.dtypes import FLOAT32, DType
from opsreg.formula.expr import Expr, apply, evaluate
from opsreg.formula.functions import where

from ..common.approximations import Approximations
from ..common.bounds import Bounds

_PRIMITIVES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "logical_and": "{} && {}",
    "logical_or": "{} || {}",
    "logical_not": "!{}",
    "where": "{} ? {} : {}",
    "absolute": "fabs({})",
    "sqrt": "sqrt({})",
    "fma": "fma({}, {}, {})",
    "copysign": "copysign({}, {})",
    "to_exponent": "to_exponent({})",
    "exponent": "exponent_of({})",
    "mantissa": "mantissa_of({})",
    "erf": "erf({})",
    "erfc": "erfc({})",
    "quick_exp": "__expf({})",
    "quick_divide": "__fdividef({}, {})",
}


class _For16Bits(Approximations):
    """Uses the GPU's own exp and reciprocal. Their errors vanish in the rounding to 16 bits."""

    def divide(self, a: Expr, b: Expr) -> Expr:
        return apply("quick_divide", a, b)

    def exp(self, x: Expr, bounds: Bounds) -> Expr:
        return apply("quick_exp", x)

    def sigmoid(self, x: Expr, bounds: Bounds) -> Expr:
        e = self.exp(-abs(x), bounds)
        return self.divide(where(x < 0, e, 1), 1 + e)


def _literal(value: float, dtype: DType) -> str:
    with np.errstate(over="ignore"):
        value = float(dtype.type(value))
    if math.isfinite(value):
        return f"Real({value.hex()})"
    return "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "(-infinity())"


def formula_source(expressions: Sequence[Expr], dtype: DType, rounds_to_16_bits: bool) -> str:
    """`formula(inputs, attributes, outputs)`, which computes one element of each output."""
    lines: list[str] = []

    def print_step(expr: Expr, args: list[str]) -> str:
        if expr.kind == "constant":
            return _literal(expr.value, dtype)
        if not args:
            return f"{expr.kind}s[{expr.value}]"
        name, kind = f"v{len(lines)}", "bool" if expr.is_condition else "Real"
        lines.append(f"const {kind} {name} = {_PRIMITIVES[expr.kind].format(*args)};")
        return name

    approximations = _For16Bits if rounds_to_16_bits and dtype == FLOAT32 else Approximations
    results = evaluate(approximations(dtype).lower(expressions), print_step)
    lines += [f"outputs[{position}] = {result};" for position, result in enumerate(results)]
    header = "INLINE void formula(const Real* inputs, const Real* attributes, Real* outputs) {"
    return "\n  ".join([header, *lines]) + "\n}"
