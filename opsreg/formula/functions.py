"""The functions that a formula may use, beside Python's operators and `abs`."""

from opsreg.formula.expr import Expr, Operand, apply, as_number, walk


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Select by a condition. The derivative is that of the selected side, at a kink too."""
    return apply("where", condition, if_true, if_false)


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger operand, or NaN if either is. At a tie the derivative is `a`'s."""
    a, b = as_number(a), as_number(b)
    return where(_or_nan(a < b, b), b, a)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller operand, or NaN if either is. At a tie the derivative is `a`'s."""
    a, b = as_number(a), as_number(b)
    return where(_or_nan(b < a, b), b, a)


def _or_nan(condition: Expr, operand: Expr) -> Expr:
    # An attribute is never NaN, and the plain comparison compiles to one instruction.
    is_data = any(step.kind == "input" for step in walk([operand]))
    return condition | (operand != operand) if is_data else condition


def clip(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def sqrt(x: Operand) -> Expr:
    return apply("sqrt", x)


def exp(x: Operand) -> Expr:
    return apply("exp", x)


def expm1(x: Operand) -> Expr:
    """exp(x) - 1, accurate near 0."""
    return apply("expm1", x)


def log(x: Operand) -> Expr:
    return apply("log", x)


def log1p(x: Operand) -> Expr:
    """log(1 + x), accurate near 0."""
    return apply("log1p", x)


def tanh(x: Operand) -> Expr:
    return apply("tanh", x)


def sigmoid(x: Operand) -> Expr:
    """1 / (1 + exp(-x)), accurate in both tails."""
    return apply("sigmoid", x)


def erf(x: Operand) -> Expr:
    return apply("erf", x)


def normal_cdf(x: Operand) -> Expr:
    """(1 + erf(x / sqrt(2))) / 2, accurate in the lower tail."""
    return apply("normal_cdf", x)
