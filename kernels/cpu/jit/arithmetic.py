"""Evaluates expressions on vectors."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from opsreg.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, UNSIGNED, DType, as_dtype
from opsreg.formula import cast
from opsreg.formula.dtypes import is_typed, number_in
from opsreg.formula.expr import CASTS, COMPARISONS, Expr, input_at, rewrite, walk

from ...common.bounds import bounds_of
from ...common.lowering import lowered
from .code import F32, F64, I32, I64, Code, Value, Variable
from .vectors import decoded, encoded, held_as

_DIGITS = {FLOAT32: 23, FLOAT64: 52}
_SYMBOLS = dict(zip(COMPARISONS, ("<", "<=", "==", "!="), strict=True))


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


def _instruction(name: str, *args: Value) -> Value:
    code = args[0].code
    return Value(code, getattr(code.builder, name)(*(x.ir for x in code.alike(*args))))


def _from_c_library(name: str, *args: Value) -> Value:
    """One call for each lane."""
    code, element = args[0].code, args[0].element
    name, values = f"{name}f" if element == F32 else name, code.alike(*args)
    if not (lanes := values[0].lanes):
        return code.call(name, element, *values)
    spilled = [code.stack(value.ir.type) for value in values]
    for slot, value in zip(spilled, values, strict=True):
        slot.store(value)
    for lane in code.range(0, code.constant(lanes)):
        places = [slot.offset(lane * _dtype_of(args[0]).itemsize) for slot in spilled]
        places[0].store(code.call(name, element, *(place.load(element) for place in places)))
    return spilled[0].load(values[0].ir.type)


def _or_library(name: str, is_rare: Value, x: Value, usual: Value, *others: Value) -> Value:
    result = Variable(usual)
    with x.code.rarely(is_rare):
        result.value = is_rare.select(_from_c_library(name, x, *others), usual)
    return result.value


def _fmod(x: Value, y: Value) -> Value:
    """A quotient that fits the digits is right or 1 too large, and what it leaves is exact."""
    code, size, divisor = x.code, _intrinsic("fabs", x), _intrinsic("fabs", y)
    whole = code.math("trunc", size / divisor)
    rest = code.math("fma", -whole, divisor, size)
    usual = code.math("copysign", (rest < 0).select(rest + divisor, rest), x)
    fits = (whole < 2.0 ** _DIGITS[_dtype_of(x)]) & (divisor < math.inf)
    return _or_library("fmod", ~fits, x, usual, y)


def _quotient(x: Value, factor: Value, shift: Value) -> Value:
    """x // d for a positive d, as a product and a shift. A negative x is complemented."""
    sign = x >> 31
    size = x ^ sign
    high = (size.cast("zext", I64) * factor.cast("zext", I64) >> 32).cast("trunc", I32)
    quotient: Value = _instruction("lshr", high + size, shift) ^ sign
    return quotient


_FOR_ANY: dict[str, Callable[..., Value]] = {
    "quotient": _quotient,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": partial(_instruction, "xor"),
}
_FOR_FLOATS: dict[str, Callable[..., Value]] = {
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "absolute": partial(_intrinsic, "fabs"),
    "to_exponent": _to_exponent,
    "exponent": lambda x: _exponent_bits(x).cast("trunc", I32).cast("sitofp", x.element),
    "mantissa": _mantissa,
    "fmod": _fmod,
    "power": partial(_from_c_library, "pow"),
    **{
        name: partial(_intrinsic, name)
        for name in ("sqrt", "fma", "copysign", "floor", "ceil", "trunc", "rint")
    },
    **{
        name: partial(_from_c_library, name.replace("arc", "a"))
        for name in ("erf", "erfc", "tan", "arcsin", "arccos", "arctan")
    },
}


def _for_integers(kind: str, is_unsigned: bool, *args: Value) -> Value:
    code, x = args[0].code, args[0]
    if kind in COMPARISONS:
        compare = code.builder.icmp_unsigned if is_unsigned else code.builder.icmp_signed
        return Value(code, compare(_SYMBOLS[kind], *(each.ir for each in code.alike(*args))))
    if kind in ("negative", "absolute"):
        negated: Value = 0 - x
        return negated if kind == "negative" else x if is_unsigned else (x < 0).select(negated, x)
    quotient, remainder = _divided(x, args[1], is_unsigned)
    return args[1].equals(0).select(0, quotient if kind == "floor_divide" else remainder)


def _divided(x: Value, y: Value, is_unsigned: bool) -> tuple[Value, Value]:
    """Python's // and %. The hardware traps on a divisor of 0, and on the lowest number over -1."""
    if is_unsigned:
        safe = y.equals(0).select(1, y)
        return x // safe, x % safe
    safe = (y.equals(0) | y.equals(-1)).select(1, y)
    quotient = y.equals(-1).select(0 - x, _instruction("sdiv", x, safe))
    rest = x - quotient * y
    is_off = rest.differs(0) & (_instruction("xor", rest, y) < 0)
    return is_off.select(quotient - 1, quotient), is_off.select(rest + y, rest)


def converted(x: Value, source: DType, dtype: DType) -> Value:
    """As the op `cast` converts. The result is never a bool: that is a comparison."""
    is_signed = source != BOOL and source not in UNSIGNED
    if dtype in FLOATS:
        if source not in FLOATS:
            via = F64 if dtype.itemsize == 2 and source.itemsize > 2 else held_as(dtype)
            x = x.cast("sitofp" if is_signed else "uitofp", via)
        return decoded(encoded(x, dtype), dtype)
    if source in FLOATS:
        source = dtype if dtype.itemsize >= 4 else as_dtype("int32")
        x = _truncated(x, source)
    if source != BOOL and dtype.itemsize <= source.itemsize:
        return x.cast("trunc", held_as(dtype))
    return x.cast("sext" if is_signed else "zext", held_as(dtype))


def _truncated(x: Value, dtype: DType) -> Value:
    """Out of range it gives the nearest integer, and for NaN 0."""
    limits = np.iinfo(dtype)
    fits = x < float(limits.max + 1)
    inside = fits.select(x.at_least(float(limits.min)), 0)
    whole = inside.cast("fptoui" if dtype in UNSIGNED else "fptosi", held_as(dtype))
    return (x >= float(limits.max + 1)).select(constant_in(x.code, limits.max, dtype), whole)


def constant_in(code: Code, number: float, dtype: DType) -> Value:
    return code.constant(number_in(number, dtype).item(), held_as(dtype))


def computed(
    expressions: Sequence[Expr], inputs: Sequence[Value], scalars: Sequence[Value] = ()
) -> tuple[Value, ...]:
    """The expressions' values. Those without dtypes take floats, all of one precision."""
    code = (*inputs, *scalars)[0].code
    if not is_typed(expressions):
        dtype = _dtype_of(inputs[0])
        in_dtype = rewrite(expressions, partial(_typed_leaf, dtype))
        expressions = [cast(root, dtype) for root in in_dtype]
    return evaluated(code, expressions, inputs, scalars)


def _typed_leaf(dtype: DType, expr: Expr) -> Expr | None:
    if expr.kind == "attribute":
        return cast(expr, dtype)
    return input_at(expr.value, dtype) if expr.kind == "input" else None


def evaluated(
    code: Code, expressions: Sequence[Expr], inputs: Sequence[Value], scalars: Sequence[Value] = ()
) -> tuple[Value, ...]:
    """The values of expressions whose inputs have dtypes."""
    known: dict[Expr, Value] = {}
    roots = lowered(tuple(expressions))
    for expr in walk(roots):
        if expr.kind == "input":
            known[expr] = inputs[expr.value]
        elif expr.kind == "attribute":
            known[expr] = scalars[expr.value].to(F64)
        else:
            known[expr] = value_of(code, expr, known)
    return tuple(known[root] for root in roots)


def value_of(code: Code, expr: Expr, known: Mapping[Expr, Value]) -> Value:
    """One lowered step, once its arguments are known."""
    if expr.kind == "constant":
        return constant_in(code, expr.value, expr.dtype)
    args = [known[arg] for arg in expr.args]
    if expr.kind == "where":
        return _chosen(expr.args[0], args[1], args[2], known)
    return _operation(expr, args)


def _operation(expr: Expr, args: list[Value]) -> Value:
    source = expr.args[-1].dtype
    if expr.kind in CASTS:
        if source in FLOATS and expr.dtype.kind in "iu" and _fits(expr.args[0], expr.dtype):
            whole = args[0].equals(args[0]).select(args[0], 0).cast("fptosi", I32)
            return whole.cast("trunc", held_as(expr.dtype))
        return converted(args[0], source, expr.dtype)
    if expr.kind == "or_library":
        return _or_library(expr.value, *args)
    if expr.kind in _FOR_ANY:
        return _FOR_ANY[expr.kind](*args)
    if source in FLOATS:
        return _FOR_FLOATS[expr.kind](*args)
    return _for_integers(expr.kind, source in UNSIGNED, *args)


def _fits(x: Expr, dtype: DType) -> bool:
    """Whether it is plainly far inside int32, through which floats become shorter integers."""
    return dtype.itemsize < 4 and all(abs(bound) < 2**30 for bound in bounds_of(x))


def _chosen(condition: Expr, if_true: Value, if_false: Value, known: Mapping[Expr, Value]) -> Value:
    """A scalar part of the condition stays out of the mask, which it would slow."""
    if condition.kind in ("logical_or", "logical_and"):
        scalar, vector = sorted(
            (known[part] for part in condition.args), key=lambda x: x.lanes or 0
        )
        if vector.lanes and not scalar.lanes:
            by_lane = vector.select(if_true, if_false)
            if condition.kind == "logical_or":
                return scalar.select(if_true, by_lane)
            return scalar.select(by_lane, if_false)
        if condition.kind == "logical_or" and if_true.is_float:
            # The inner choice of a maximum is one instruction, unless LLVM joins the two again.
            first, second = (known[part] for part in condition.args)
            inner = first.code.math("arithmetic.fence", first.select(if_true, if_false))
            return second.select(if_true, inner)
    return known[condition].select(if_true, if_false)


def applied(function: Callable[[Expr], Expr], x: Value) -> Value:
    """A formula of one input, such as `exp`, on a value."""
    return computed([function(input_at(0))], [x])[0]
