"""Decides whether rounding explains the difference between two sides' results."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.conformance.cases.case import same_values
from opsreg.conformance.divergence.parts import Engine, Values, tensors
from opsreg.conformance.references.precision import precision_of
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, Array, DType
from opsreg.core.errors import OpError
from opsreg.core.registry import BUILTINS
from opsreg.graph.ir import Graph, describe, spec_of_array
from opsreg.graph.runtime.placement import data_inputs

ROUNDINGS = 16
"""How many roundings' worth two correct results may differ by."""
HALF_ROUNDINGS = 2
"""The same for 16-bit floats, whose sums are kept in float32."""

DIRECTIONS = 4
NUDGE = 4
"""In epsilons: enough to survive rounding where the step cannot run in float64."""


class Verdict(NamedTuple):
    message: str
    errors: tuple[float, ...] = ()
    """Each side's distance from the float64 result, if there is one."""


@attrs.frozen(slots=False)
class Referee:
    """A third run of a step: its float64 result, and how far rounding its inputs moves that.

    It uses only built-in kernels, so that a kernel under test does not vouch for itself.
    """

    part: Graph
    values: Values
    engine: Engine

    @cached_property
    def wide(self) -> list[Array] | None:
        """The results from inputs and weights widened to float64, if the step takes those."""
        return self._run(lambda name, x: x.astype(FLOAT64))

    @cached_property
    def results(self) -> list[Array] | None:
        return self.wide or self._run(lambda name, x: x)

    @property
    def rounds_twice(self) -> bool:
        """Whether a rounded intermediate value may fall on either side of a jump."""
        names = [node.op.name for node in self.part.nodes]
        return len(names) > 1 or any("quantize" in name or "qlinear" in name for name in names)

    def nudged(self, seed: int, sign: int) -> list[Array] | None:
        """The results for inputs moved a little in a random direction, or its opposite."""
        random, data = np.random.default_rng(seed), data_inputs(self.part)

        def nudge(name: str, x: Array) -> Array:
            wide = x.astype(FLOAT64)
            if name in data:
                # A whole number is a count, an exponent or a mask, and was never rounded.
                size = sign * NUDGE * precision_of(x.dtype).eps * (wide != np.rint(wide))
                wide = np.asarray(wide * (1 + size * random.uniform(-1, 1, x.shape)))
            return wide if self.wide else wide.astype(x.dtype)

        return self._run(nudge)

    def _run(self, change: Callable[[str, Array], Array]) -> list[Array] | None:
        def changed(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [changed(name, element) for element in value]
            return change(name, value) if getattr(value, "dtype", "") in FLOATS else value

        part = self.part
        constants = {name: changed(name, x) for name, x in part.constants.items()}
        feeds = {name: changed(name, self.values[name]) for name in part.inputs}
        try:
            results = self.engine(attrs.evolve(part, constants=constants, registry=BUILTINS), feeds)
        except OpError:
            return None
        return [array for _, array in tensors(part.outputs, results)]


def judge(ours: Sequence[Any], theirs: Sequence[Any], referee: Referee) -> Verdict | None:
    """What is wrong with the first output that differs, if one does."""
    names = referee.part.outputs
    for name, a, b in zip(names, ours, theirs, strict=True):
        if form_of(a) != form_of(b):
            return Verdict(f"{name} is {form_of(a)} against {form_of(b)}")
    pairs = zip(tensors(names, ours), tensors(names, theirs), strict=True)
    with np.errstate(all="ignore"):
        verdicts = (_judged(name, a, b, i, referee) for i, ((name, a), (_, b)) in enumerate(pairs))
        return next(filter(None, verdicts), None)


def form_of(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of ({', '.join(map(form_of, value))})"
    if isinstance(value, dict):
        return f"a map with the keys {sorted(value)}"
    return "an empty optional" if value is None else describe(spec_of_array(value))


def _judged(name: str, a: Array, b: Array, position: int, referee: Referee) -> Verdict | None:
    wrong = ~same_values(a, b)
    if not wrong.any():
        return None
    if a.dtype.kind in "Oc":
        return Verdict(_message(name, a, b, wrong, wrong))
    gap = _distance(a, b)
    if a.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
        gap = np.maximum(gap, wrong)
    for allowance in _allowances(a, b, position, referee):
        wrong = wrong & ~(gap <= allowance)
        if not wrong.any():
            return None
    exact = _at(referee.wide, position, a)
    if exact is None or a.dtype == FLOAT64 or (a.dtype in FLOATS and exact.dtype != FLOAT64):
        return Verdict(_message(name, a, b, wrong, gap))
    errors = tuple(float(_distance(side, exact)[wrong].max()) for side in (a, b))
    return Verdict(_message(name, a, b, wrong, gap), errors)


def _at(results: Sequence[Array] | None, position: int, like: Array) -> Array | None:
    fits = results is not None and position < len(results) and results[position].shape == like.shape
    return results[position] if results and fits else None


def _distance(a: Array, b: Array) -> Array:
    """Infinite where only one is NaN."""
    a, b = a.astype(FLOAT64), b.astype(FLOAT64)
    return np.where(same_values(a, b), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _sizes(x: Array) -> Array:
    return np.nan_to_num(abs(x.astype(FLOAT64)), posinf=0)


def _allowances(a: Array, b: Array, position: int, referee: Referee) -> Iterator[Array]:
    """For each element, ever better estimates of what rounding can do. Each costs one more run."""
    roundings = HALF_ROUNDINGS if a.dtype.itemsize == 2 else ROUNDINGS
    yield roundings * _rounding(np.minimum(_sizes(a), _sizes(b)), a.dtype)
    centre = _at(referee.results, position, a)
    if centre is None:
        return
    sizes = _sizes(centre)
    own = _rounding(sizes, a.dtype)
    smooth_limit = _largest_smooth_change(sizes, a.dtype, referee)
    change = np.zeros(a.shape)
    for seed, sign in product(range(DIRECTIONS), (1, -1)):
        if (result := _at(referee.nudged(seed, sign), position, a)) is not None:
            change = np.maximum(change, np.nan_to_num(_distance(result, centre), posinf=0))
            jumps = change > smooth_limit
            noise = np.where(jumps, 0, change) / NUDGE
            # A few directions can miss one element's cancellation, but not the typical one.
            cancelling = noise[noise > 2 * _epsilon(a.dtype) * sizes]
            typical = np.median(cancelling) if cancelling.size else 0
            yield roundings * (own + noise + typical) + change * (jumps & referee.rounds_twice)


def _epsilon(dtype: DType) -> float:
    return precision_of(dtype).eps if dtype in FLOATS else 0


def _rounding(sizes: Array, dtype: DType) -> Array:
    """One rounding of each element.

    Runtimes compute tanh, erf and their like to an absolute error, so small elements are judged on
    the scale of the largest, up to 1. Some also flush subnormal numbers to 0.
    """
    if dtype not in FLOATS:
        return np.zeros(())
    smallest = precision_of(FLOAT32 if dtype.itemsize == 2 else dtype).tiny
    scale = max(min(sizes.max(), 1), precision_of(dtype).tiny)
    return _epsilon(dtype) * (sizes + scale) + smallest


def _largest_smooth_change(sizes: Array, dtype: DType, referee: Referee) -> float:
    """A nudge that moves a result further than this has crossed a jump, as in floor or select."""
    part = referee.part
    inputs = tensors(part.inputs, [referee.values[name] for name in part.inputs])
    floats = [sizes, *(_sizes(x) for _, x in inputs if x.dtype in FLOATS)]
    return float(_epsilon(dtype) ** 0.5 * max(x.max(initial=0) for x in floats))


def _message(name: str, a: Array, b: Array, wrong: Array, gap: Array) -> str:
    index = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, gap, -1)), a.shape)))
    ours, theirs = (repr(x[index]) if x.dtype.hasobject else str(x[index]) for x in (a, b))
    count = f"{np.count_nonzero(wrong)} of {a.size} elements differ"
    return f"{name}{list(index) or ''} is {ours} against {theirs}; {count}"
