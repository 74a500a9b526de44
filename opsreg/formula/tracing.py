"""An op's arithmetic, traced from a Python function."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

import attrs

from opsreg.core.caches import remember
from opsreg.core.dtypes import DType
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef
from opsreg.formula.derivative import derivative, times_upstream, without_marks
from opsreg.formula.expr import (
    Expr,
    apply,
    as_number,
    attribute_at,
    input_at,
    rewrite,
    substituted,
)

CACHED_TRACES = 256


@attrs.frozen(eq=False)
class Formula:
    """Gives one expression for each output of an op.

    Float attributes are leaves of the expression, in the order of `scalars`, so one compiled
    kernel serves all their values. Any other attribute, or None, is plain Python to the function.
    """

    function: Callable[..., Any]
    arity: int
    scalars: tuple[str, ...]
    slopes: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    """Gives the slope for each input, in place of the automatic derivative."""
    covers: Callable[[Call], bool] | None = attrs.field(default=None, kw_only=True)
    """Whether it serves a call. The op's own portable kernel takes the others."""
    precision: DType | None = attrs.field(default=None, kw_only=True)
    """The dtype to compute in, if not that of the inputs."""
    has_own_kernel: bool = attrs.field(default=False, kw_only=True)
    """Whether the op's own kernel beats the formula, which then must not be fused."""
    is_continuous: bool = attrs.field(default=False, kw_only=True)
    """Whether its comparisons only guard special values, so that its inputs need no rounding."""
    is_composed: bool = attrs.field(default=False, kw_only=True)
    """Whether the expressions already spell out their conversions, broadcasts and sums."""
    tested: frozenset[int] = attrs.field(default=frozenset(), kw_only=True)
    """For a composed one, the inputs that something discontinuous in it reads."""
    _traces: dict[Any, tuple[Expr, ...]] = attrs.field(factory=dict, init=False)

    def trace(self, attributes: Mapping[str, Any]) -> tuple[Expr, ...]:
        """The expressions. The function runs once for each set of attributes that it can see."""
        key = tuple(sorted(self._plain(attributes).items()))
        if (roots := self._traces.get(key)) is None:
            roots = rewrite(self._results(self.function, attributes), without_marks)
            remember(self._traces, key, roots, CACHED_TRACES)
        return roots

    def _plain(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in attributes.items() if name not in self.scalars or x is None}

    def _results(
        self, function: Callable[..., Any], attributes: Mapping[str, Any]
    ) -> tuple[Expr, ...]:
        leaves = {name: attribute_at(position) for position, name in enumerate(self.scalars)}
        results = function(*map(input_at, range(self.arity)), **leaves | self._plain(attributes))
        return tuple(map(as_number, results if isinstance(results, tuple) else [results]))

    def _with_slopes(self, attributes: Mapping[str, Any]) -> tuple[Expr, ...]:
        """The expressions, marked with any slopes of their own for `derivative` to use."""
        results = self._results(self.function, attributes)
        if self.slopes is None:
            return results
        slopes = self._results(self.slopes, attributes)
        if len(slopes) != self.arity or len(results) != 1:
            expected = f"{self.arity} derivatives" if self.arity > 1 else "one value"
            raise OpError(f"expected one output, and {expected} from derivative, got {len(slopes)}")
        pairs = (each for i, slope in enumerate(slopes) for each in (input_at(i), slope))
        return (apply("with_slopes", *results, *pairs),)

    def gradient(self, wanted: Sequence[int], outputs: Sequence[int]) -> "Formula":
        """The formula of the inputs and then each of `outputs`' g, for the inputs at `wanted`."""

        def gradients(*inputs: Expr, **attributes: Any) -> tuple[Expr, ...]:
            ys = self._with_slopes(attributes)
            pairs = list(zip(outputs, inputs[self.arity :], strict=True))
            return tuple(
                reduce(add, (times_upstream(derivative(ys[i], inputs[at]), g) for i, g in pairs))
                for at in wanted
            )

        arity = self.arity + len(outputs)
        return Formula(gradients, arity, self.scalars, precision=self.precision)

    def inlined(self, op: OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The result of calling `op`, whose formula this is, inside another formula."""
        if len(inputs) != self.arity:
            raise Mismatch("inputs", self.arity, len(inputs)).within(op.name, "input_count")
        values = dict(keywords)
        for each in op.attributes:
            if each.required and each.name not in values:
                raise Mismatch(each.name, "a value", "none").within(op.name, "attribute")
            value = values.setdefault(each.name, each.default)
            if not (isinstance(value, Expr) and each.kind == "float"):
                values[each.name] = each.convert(value)
        for name in values.keys() - {each.name for each in op.attributes}:
            raise OpError(f"{op.name}: unknown attribute {name!r}", op=op.name, argument=name)
        scalars = [as_number(0 if values[name] is None else values[name]) for name in self.scalars]
        results = substituted(self._with_slopes(values), list(map(as_number, inputs)), scalars)
        return results[0] if len(results) == 1 else results


def formula_of(op: OpDef) -> Formula:
    assert isinstance(op.formula, Formula)
    return op.formula
