"""What attention does between its products, and the way back through it, as formulas."""

import math
import operator
from functools import reduce
from typing import Any

from opsreg.core.dtypes import DType
from opsreg.formula import Expr, cast, clip, exp, maximum, tanh, where
from opsreg.formula.derivative import derivative
from opsreg.formula.reducing import narrowed, reduced, total

from ..fused import fused
from ..linalg.products import split

KEYS = (-1,)


def lift(factor: DType) -> int:
    """Weights are stored so much larger, since in float16 a long row's would be subnormal."""
    return 2**14 if factor == "float16" else 1


def _conditions(key: Expr, query: Expr, offset: Expr, *limits: Any) -> list[Expr]:
    """For each limit that is given, where it lets a key be seen."""
    left, right, covered, ends = limits
    ends = None if ends is None else cast(ends, "int64")
    own = query + offset if ends is None else query + offset + ends
    seen = [key < end for end in (covered, ends) if end is not None]
    seen += [] if left is None else [key >= own - left]
    return seen if right is None else [*seen, key <= own + right]


class _Scores:
    """The scores after each stage, by its name."""

    def __init__(self, products: Expr, *rules: Any, is_bias: bool) -> None:
        scale, softcap, mask, limits = rules
        self.seen = [] if limits is None else _conditions(*limits)
        self.seen += [] if mask is None or is_bias else [mask != 0]
        self.product = products * scale
        self.softcap = self.product if softcap is None else tanh(self.product / softcap) * softcap
        biased = self.softcap + narrowed(mask, products) if is_bias else self.softcap
        self.mask = self.if_seen(biased, -math.inf)
        # A row with every key hidden gives zeros.
        self.largest = reduced("fmax", self.mask, KEYS)
        e = exp(self.mask - where(self.largest == -math.inf, 0, self.largest))
        self.softmax = e * narrowed(1 / maximum(total(e, KEYS), 1), products)
        self.numerators = e

    def weights(self, factor: DType) -> list[Expr]:
        return split(self.softmax if lift(factor) == 1 else self.softmax * lift(factor), factor)

    def if_seen(self, x: Expr, otherwise: float) -> Expr:
        return where(reduce(operator.and_, self.seen), x, otherwise) if self.seen else x


@fused
def weigh(
    products: Expr, *rules: Any, stage: str | None, is_bias: bool, factor: DType
) -> list[Expr]:
    """The parts of the lifted weights, and the scores after a stage if one is named."""
    scores = _Scores(products, *rules, is_bias=is_bias)
    parts = scores.weights(factor)
    return [*parts, getattr(scores, stage)] if stage else parts


@fused
def weigh_back(
    products: Expr,
    d: Expr,
    g: Expr | None,
    unit: Expr | None,
    *rules: Any,
    stage: str | None,
    is_bias: bool,
    factor: DType,
) -> list[Expr]:
    """The weights again, and from their gradient d those of the scaled products and of a bias."""
    scores = _Scores(products, *rules, is_bias=is_bias)

    def joined(name: str, d: Expr) -> Expr:
        return d + narrowed(g, products) if g is not None and stage == name else d

    # Relative to the heaviest key, or a weight near 1 would cancel what follows.
    d, e = joined("softmax", d), scores.numerators
    d -= reduced("fmax", where(scores.mask == scores.largest, d, -math.inf), KEYS)
    d = scores.softmax * (d - narrowed(total(d * e, KEYS) / maximum(total(e, KEYS), 1), products))
    dbias = scores.if_seen(joined("mask", d), 0) if stage == "mask" else d
    d = joined("product", joined("softcap", dbias) * derivative(scores.softcap, scores.product))
    return [
        *scores.weights(factor),
        *split(d if unit is None else d / unit, factor),
        *[dbias] * is_bias,
    ]


@fused
def gradient_unit(g: Expr) -> list[Expr]:
    """What to count the scores' gradients in, so that small ones are not subnormal in float16."""
    return [clip(reduced("fmax", abs(cast(g, "float32")), (-4, -3, -2, -1)), 2**-24, 1)]


@fused
def add_halves(high: Expr, low: Expr, unit: Expr | None) -> list[Expr]:
    return [high + low if unit is None else (high + low) * unit]


@fused
def before_end(x: Expr, key: Expr, ends: Expr) -> list[Expr]:
    return [where(key < cast(ends, "int64"), x, 0)]
