"""LeakyReLU and ELU: layers with nothing to learn, which can work in place."""

import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, Registry, lookup
from opsreg.core.spec import Dim, Shape, TensorSpec
from opsreg.declaring.family import Family
from opsreg.dispatch.api import infer
from opsreg.dispatch.execution import execute
from opsreg.formula import maximum, where
from opsreg.formula.expr import Expr, Operand
from opsreg.nn.layer import Layer

# These ops are right only for alpha > 0, so they stay out of the public catalogue.
_family = Family("nn", Registry(BUILTINS))
_ALIKE = {"y": "*shape", "g": "*shape"}


@_family.elementwise(derivative=False)
def lrelu_inplace(x: Expr, *, alpha: Operand) -> Expr:
    """`lrelu`, with -0 made +0, so that an output of -0 is always a negative that underflowed."""
    return where(x < 0, alpha * x, abs(x))


@_family.elementwise(derivative=False, shapes=_ALIKE)
def lrelu_inplace_bp(y: Expr, g: Expr, *, alpha: Operand) -> Expr:
    """The gradient of `lrelu` from its output. Only its reciprocal tells -0 from +0."""
    return where((y < 0) | (1 / y < 0), alpha * g, g)


@_family.elementwise(derivative=False, shapes=_ALIKE)
def elu_inplace_bp(y: Expr, g: Expr, *, alpha: Operand) -> Expr:
    """The gradient of `elu` from its output, which rounding may have put just below -alpha."""
    return where(y > 0, g, maximum(y + alpha, 0) * g)


class _Rectifier(Layer):
    _op: ClassVar[str]
    _inplace_ops: ClassVar[tuple[OpDef, OpDef]]
    """The forward op, and its gradient from the output."""

    def __init__(self, alpha: float, inplace: bool) -> None:
        super().__init__()
        self._alpha: float = self._checked(Attribute("alpha", "float"), alpha)
        self._inplace: bool = self._checked(Attribute("inplace", "bool"), inplace)
        if self._inplace and self._alpha <= 0:
            self._inplace = False
            warnings.warn(
                f"{type(self).__name__}: inplace is turned off, because with alpha={self._alpha} "
                "the output does not tell the input's sign",
                stacklevel=3,
            )

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def inplace(self) -> bool:
        return self._inplace

    def forward(self, x: Array) -> Array:
        if self._inplace:
            return execute(self._inplace_ops[0], x, alpha=self._alpha, out=x)
        return execute(self._op, x, alpha=self._alpha)

    def backward(self, x: Array, g: Array) -> Array:
        if not self._inplace:
            return execute(f"{self._op}_bp", x, g, alpha=self._alpha)
        try:
            return execute(self._inplace_ops[1], x, g, alpha=self._alpha, out=g)
        except OpError as error:
            if error.constraint != "out":
                raise
        # g cannot hold the result: it is read-only, broadcast, too narrow or a list.
        return execute(self._inplace_ops[1], x, g, alpha=self._alpha)

    def output_shape(self, shape: Iterable[Dim]) -> Shape:
        output: TensorSpec = infer(self._op, TensorSpec(shape, FLOAT32), alpha=self._alpha)
        return output.shape

    def _settings(self) -> dict[str, Any]:
        return {"alpha": self._alpha, "inplace": self._inplace}


class LeakyReLU(_Rectifier):
    """alpha * x below 0, else x.

    In place, `forward` overwrites x and `backward` overwrites g. That needs alpha > 0: any other
    alpha turns it off with a warning.
    """

    _op = "lrelu"
    _inplace_ops = (lrelu_inplace, lrelu_inplace_bp)

    def __init__(self, alpha: float = 0.01, inplace: bool = False) -> None:
        super().__init__(alpha, inplace)


class ELU(_Rectifier):
    """x above 0, else alpha * (exp(x) - 1).

    In place, `forward` overwrites x and `backward` overwrites g. That needs alpha > 0: any other
    alpha turns it off with a warning. The slope is then rebuilt as y + alpha, so far below 0 it is
    accurate only in absolute terms: at x = -50 it is 0, not 2e-22.
    """

    _op = "elu"
    _inplace_ops = (lookup(BUILTINS, "elu"), elu_inplace_bp)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha, inplace)
