"""An elementwise op's arithmetic, traced from a Python function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from opsreg.core.errors import OpError
from opsreg.formula.derivative import derivative, scaled
from opsreg.formula.expr import Expr, as_number, attribute_at, input_at


@attrs.frozen
class Formula:
    """Gives one expression for each output of an op.

    Float attributes are leaves of the expression, in the order of `scalars`, so one compiled
    kernel serves all their values. Any other attribute, or None, is plain Python to the function.
    """

    function: Callable[..., Any]
    arity: int
    scalars: tuple[str, ...]
    outputs: int = 1

    def trace(self, attributes: Mapping[str, Any]) -> tuple[Expr, ...]:
        leaves = {
            name: attribute_at(position)
            for position, name in enumerate(self.scalars)
            if name not in attributes or attributes[name] is not None
        }
        results = self.function(*map(input_at, range(self.arity)), **{**attributes, **leaves})
        expressions = tuple(map(as_number, results if isinstance(results, tuple) else [results]))
        if len(expressions) != self.outputs:
            expected = "one value" if self.outputs == 1 else f"{self.outputs} derivatives"
            raise OpError(f"expected a formula that returns {expected}, got {len(expressions)}")
        return expressions

    def gradient(self, slopes: Callable[..., Any] | None, wanted: Sequence[int]) -> "Formula":
        """The formula of the same inputs and then `g`, for the gradients of those at `wanted`.

        `slopes`, if given, replaces the automatic derivative.
        """

        def gradients(*inputs: Expr, **attributes: Any) -> tuple[Expr, ...]:
            *xs, g = inputs
            if slopes is None:
                y = as_number(self.function(*xs, **attributes))
                return tuple(scaled(derivative(y, xs[position]), g) for position in wanted)
            given = attrs.evolve(self, function=slopes, outputs=len(xs)).trace(attributes)
            return tuple(scaled(given[position], g) for position in wanted)

        return Formula(gradients, self.arity + 1, self.scalars, len(wanted))
