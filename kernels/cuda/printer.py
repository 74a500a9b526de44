"""Prints typed expressions as CUDA C++."""

import math
from collections.abc import Sequence

import numpy as np

from opsreg.core.dtypes import FLOATS, INTEGERS, DType, as_dtype, compute_dtype
from opsreg.formula import where
from opsreg.formula.dtypes import number_in
from opsreg.formula.expr import CASTS, Expr, apply, evaluate

from ..common.approximations import Approximations
from ..common.bounds import Bounds
from ..common.lowering import lowered
from .nvrtc import c_type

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
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "where": "{} ? {} : {}",
    "absolute": "fabs({})",
    "floor_divide": "floor_quotient({}, {})",
    "remainder": "floor_remainder({}, {})",
    "exponent": "exponent_of({})",
    "mantissa": "mantissa_of({})",
    "power": "pow({}, {})",
    "quick_exp": "__expf({})",
    "quick_divide": "__fdividef({}, {})",
}
"""Any other is a function of its own name."""
_WRAPPING = ("add", "subtract", "multiply", "negative")


class _For16Bits(Approximations):
    """Uses the GPU's own exp and reciprocal. Their errors vanish in the rounding to 16 bits."""

    def divide(self, a: Expr, b: Expr) -> Expr:
        return apply("quick_divide", a, b) if self.single else a / b

    def exp(self, x: Expr, bounds: Bounds) -> Expr:
        return apply("quick_exp", x) if self.single else super().exp(x, bounds)

    def sigmoid(self, x: Expr, bounds: Bounds) -> Expr:
        e = self.exp(-abs(x), Bounds(high=0))
        return self.divide(where(x < 0, e, 1), 1 + e)


def held_type(dtype: DType) -> str:
    return c_type(compute_dtype(dtype))


def literal(value: float, dtype: DType) -> str:
    number = number_in(value, dtype).item()
    if dtype not in FLOATS:
        return f"({c_type(dtype)})({int(number) % 2**64}ull)"
    if math.isfinite(number):
        return f"{held_type(dtype)}({float(number).hex()})"
    special = (
        "not_a_number()" if math.isnan(number) else "infinity()" if number > 0 else "-infinity()"
    )
    return f"{held_type(dtype)}({special})"


def _cast(x: str, source: DType, dtype: DType) -> str:
    if dtype in FLOATS and dtype.itemsize == 2:
        exact = x if source in FLOATS else f"double({x})"
        return f"float({c_type(dtype)}({exact}))"
    if source in FLOATS and dtype not in FLOATS:
        via = dtype if dtype.itemsize >= 4 else as_dtype("int32")
        limits = (literal(limit, via) for limit in (np.iinfo(via).min, np.iinfo(via).max))
        x = f"truncated({x}, {', '.join(limits)})"
    return f"({c_type(dtype)})({x})"


def operation(expr: Expr, args: Sequence[str]) -> str:
    kind, dtype = expr.kind, expr.dtype
    if kind in CASTS:
        return _cast(args[0], expr.args[0].dtype, dtype)
    if kind == "or_library":
        return f"{args[0]} ? {expr.value}({args[1]}) : {args[2]}"
    if dtype in INTEGERS and kind in (*_WRAPPING, "absolute"):  # C++ wraps unsigned numbers alone
        unsigned = [f"({c_type(as_dtype(f'u{max(4, dtype.itemsize)}'))})({x})" for x in args]
        if kind == "absolute":
            return f"{args[0]} > 0 || {args[0]} == 0 ? {unsigned[0]} : -{unsigned[0]}"
        args = unsigned
    call = f"{kind.replace('arc', 'a')}({', '.join(['{}'] * len(args))})"
    return _PRIMITIVES.get(kind, call).format(*args)


def statements(
    expressions: Sequence[Expr],
    inputs: Sequence[str],
    targets: Sequence[str],
    rounds_to_16_bits: bool = False,
) -> str:
    """A block that computes the expressions, and puts each in place of {} in its target."""
    lines: list[str] = []

    def print_step(expr: Expr, args: list[str]) -> str:
        if expr.kind == "constant":
            return literal(expr.value, expr.dtype)
        if expr.kind == "attribute":
            return f"scalars.values[{expr.value}]"
        kind = held_type(expr.dtype)
        value = operation(expr, args) if args else inputs[expr.value]
        lines.append(f"const {kind} v{len(lines)} = ({kind})({value});")
        return f"v{len(lines) - 1}"

    approximations = _For16Bits if rounds_to_16_bits else Approximations
    results = evaluate(lowered(tuple(expressions), approximations), print_step)
    stores = (target.replace("{}", result) for target, result in zip(targets, results, strict=True))
    return "\n".join(["{", *lines, *stores, "}"])
