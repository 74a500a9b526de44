"""What an elementwise op may use, beside `+ - * / **`, comparisons, `& | ~` and `abs`."""

from opsreg.formula.expr import Expr
from opsreg.formula.functions import (
    clip,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    normal_cdf,
    sigmoid,
    sqrt,
    tanh,
    where,
)

__all__ = [
    "Expr",
    "clip",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "normal_cdf",
    "sigmoid",
    "sqrt",
    "tanh",
    "where",
]
