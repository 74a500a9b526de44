"""Makes a recipe into a call in one dtype."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import LAYOUTS, Case, forward_of, is_builtin
from opsreg.conformance.cases.data import around, converted, drawn_from, filled
from opsreg.conformance.cases.recipes import Recipe, leading_input, starting_points
from opsreg.conformance.references.evaluation import MOST_IN_LONGDOUBLE, Evaluator, takes_extremes
from opsreg.conformance.references.intervals import kinks
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS, Array, DType, DTypes, as_dtype
from opsreg.core.errors import OpError
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.opdef import Input, OpDef, as_tuple
from opsreg.core.registry import Registry, cached_with_op
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.dispatch.api import infer
from opsreg.dispatch.binding import bind_attributes

_MOST_ELEMENTS = 2**21
_FOR_THE_FIRST_INPUT = ("infinite", "masked", "half_masked", "offset", "overflowing", "negative")
"""An infinite weight or gain means nothing."""
_NOT_FINITE = ("nan", "infinite", "masked", "half_masked")
_PRODUCTS = ("reduce_prod", "cumprod")
_LONGEST_PRODUCT = 64
"""More factors of ordinary size overflow, or not, with the order in which they are taken."""
_HAS_WIDER_FLOAT = bool(np.finfo(np.longdouble).max > np.finfo(np.float64).max)


def _dtype_attribute(op: OpDef) -> str | None:
    """The attribute that sets the dtype of an op that has no data to take it from."""
    names = [each.name for each in op.attributes if each.kind == "dtype"]
    return names[0] if names and all(part.host for part in op.inputs) else None


def declared_dtypes(op: OpDef) -> DTypes:
    """The dtypes to test an op in: those of the most permissive input that it requires."""
    forward = forward_of(op)
    if not forward.inputs or _dtype_attribute(forward):
        return forward.outputs[0].dtypes
    dtypes = leading_input(forward).dtypes
    has_integer_gradient = op.formula is not None and op.align is not None
    if op.gradient_of and not has_integer_gradient:
        # The leading input may hold only integers, as quantized codes do.
        offers = (dtypes, *(part.dtypes for part in differentiable_inputs(op)))
        floats = (tuple(name for name in each.names if name in FLOATS) for each in offers)
        return DTypes(next(filter(None, floats)))
    return dtypes


def float32_first(op: OpDef) -> list[DType]:
    return sorted(declared_dtypes(op), key=lambda dtype: dtype != FLOAT32)


def starting_cases(op: OpDef, registry: Registry, most_dtypes: int) -> Iterator[Case]:
    """The op's valid samples, or what stands in for them, in each of its first few dtypes."""
    for dtype in float32_first(op)[:most_dtypes]:
        cases = Cases(op, dtype, Evaluator(registry))
        yield from filter(None, (cases.valid(x, 0) for x in starting_points(forward_of(op))))


@attrs.frozen
class Cases:
    op: OpDef
    dtype: DType
    evaluator: Evaluator
    seed: int = 0

    def is_valid(self, recipe: Recipe) -> bool:
        """Whether the declaration accepts the forward call, and it is not too large."""
        op, recipe = forward_of(self.op), self._with_codes_converted(recipe)
        given = [
            TensorSpec(x, self._dtype_of(part)) if isinstance(x, tuple) else self._given(part, x)
            for part, x in recipe.by_slot(op)
        ]
        try:
            outputs = as_tuple(infer(op, *given, **recipe.attributes))
        except Exception:  # a rule that crashes is reported by the cases that need no guessing
            return False
        return max(recipe.size, *(spec.size or 0 for spec in outputs)) <= _MOST_ELEMENTS

    def runs(self, recipe: Recipe) -> bool:
        """Whether the forward op accepts the data too, and its outputs cannot grow with them."""
        case = self.forward(recipe)
        try:
            self.evaluator.evaluate(attrs.evolve(case, may_be_invalid=True))
        except Exception:
            return False
        return all(spec.size is not None for spec in case.outputs)

    def valid(self, recipe: Recipe, number: int) -> Case | None:
        """The case, unless it is refused, too large, or has nothing in the dtype under test."""
        rng = np.random.default_rng([self.seed, zlib.crc32(self.op.name.encode()), number])
        if name := _dtype_attribute(self.op):
            recipe = recipe.with_attribute(name, self.dtype)
        recipe = self._with_codes_converted(recipe)
        if recipe.data == "overflowing" and not self._can_judge_overflow(recipe):
            return None
        if self.op.gradient_of and _hides_terms(self.op) and recipe.data in _NOT_FINITE:
            return None
        try:
            case = self.forward(recipe, rng)
            sizes = [spec.size or 0 for spec in case.outputs]
            has_data = any(not part.host for part in case.slots)
            typed = case.arrays if has_data else [*case.arrays, *case.outputs]
            if max(sizes) > _MOST_ELEMENTS or all(x.dtype != self.dtype for x in typed):
                return None
            if self.op.gradient_of:
                case = self._with_upstream(case, recipe, rng)
        except OpError:
            return None
        except Exception:  # a rule crashed, which running the case will report
            return None if self.op.gradient_of else self.forward(recipe, rng)
        return None if case.is_refused() else case

    def _can_judge_overflow(self, recipe: Recipe) -> bool:
        """The reference needs a wider range, and a definition's own steps may overflow."""
        op = forward_of(self.op)
        if self.dtype == FLOAT64:
            is_in_longdouble = takes_extremes(op) and recipe.size <= MOST_IN_LONGDOUBLE // 4
            return _HAS_WIDER_FLOAT and is_in_longdouble and op is self.op
        return self.dtype == np.float16 or not op.definition or takes_extremes(op)

    def _with_codes_converted(self, recipe: Recipe) -> Recipe:
        """Integers given for the leading input are data, not indices, so they change dtype too."""
        op = forward_of(self.op)
        pairs = recipe.by_slot(op)
        given = next((x for part, x in pairs if part is leading_input(op)), None)
        if not isinstance(given, np.ndarray) or given.dtype not in INTEGERS:
            return recipe
        if self.dtype not in leading_input(op).dtypes:
            return recipe

        def follows(part: Input, x: Any) -> bool:
            is_like_given = isinstance(x, np.ndarray) and x.dtype == given.dtype
            return is_like_given and not part.host and part.dtypes == leading_input(op).dtypes

        inputs = (converted(x, self.dtype) if follows(part, x) else x for part, x in pairs)
        return attrs.evolve(recipe, inputs=tuple(inputs))

    def forward(self, recipe: Recipe, rng: np.random.Generator | None = None) -> Case:
        """The call of the forward op, valid or not."""
        op, rng = forward_of(self.op), rng or np.random.default_rng(0)
        attributes = bind_attributes(op, recipe.attributes)
        layouts = _layouts(recipe, len(recipe.inputs))
        inputs: list[Array] = []
        for index, (part, x) in enumerate(recipe.by_slot(op)):
            dtype = self._dtype_of(part, other=recipe.mixed_dtypes and index > 0)
            if isinstance(x, tuple):
                data = _data_of(op, recipe, index)
                x = _fill(op, attributes, rng, x, dtype, data, layouts[index])
            else:
                x = self._given(part, x, dtype)
            inputs.append(x)
        return Case(op, tuple(inputs), attributes, layouts, recipe.may_be_invalid)

    def _given(self, part: Input, x: Array, dtype: DType | None = None) -> Array:
        """A sample's array of floats takes the dtype under test."""
        dtype = self._dtype_of(part) if dtype is None else dtype
        follows = x is not None and x.dtype in FLOATS and (dtype == self.dtype or dtype in FLOATS)
        return converted(x, dtype) if follows else x

    def _dtype_of(self, part: Input, *, other: bool = False) -> DType:
        preferred = [self.dtype, FLOAT32, as_dtype("int64"), as_dtype(part.dtypes.names[0])]
        if other and self.dtype in FLOATS:
            preferred.insert(0, FLOAT64 if self.dtype == FLOAT32 else FLOAT32)
        return next(dtype for dtype in preferred if dtype in part.dtypes)

    def _with_upstream(self, forward: Case, recipe: Recipe, rng: np.random.Generator) -> Case:
        """A random g, because a constant one hides both wrong indexing and softmax's gradient."""
        specs = forward.outputs
        if any(spec.size is None for spec in specs):
            found = self.evaluator.evaluate(forward).outputs
            specs = tuple(TensorSpec(y.shape, x.dtype) for y, x in zip(found, specs, strict=True))
        parts = self.op.inputs[-self.op.upstream :]
        first = forward.op.differentiable[0]
        positions = range(first, len(specs)) if parts[0].variadic else forward.op.differentiable
        layouts = _layouts(recipe, len(forward.inputs) + len(positions))
        upstream: list[Array] = []
        for at, part in zip(positions, itertools.cycle(parts)):
            if at >= len(specs) or (part.optional and recipe.upstream == "first"):
                upstream.append(None)
                continue
            dtype = next(x for x in (specs[at].dtype, self.dtype, FLOAT32) if x in FLOATS)
            data = "upstream" if recipe.upstream == "first" else recipe.upstream
            upstream.append(_fill(self.op, {}, rng, sizes_of(specs[at]), dtype, data, layouts[-1]))
        inputs = (*forward.inputs, *upstream)
        return Case(self.op, inputs, forward.attributes, layouts, forward.may_be_invalid)


def _hides_terms(op: OpDef) -> bool:
    """Whether a NaN counts where it meets padding or a mask is left to each kernel."""
    return is_builtin(op) and op.family in ("convolution", "attention", "recurrent", "streaming")


def _data_of(op: OpDef, recipe: Recipe, index: int) -> str:
    if is_builtin(op) and op.name in _PRODUCTS and recipe.size > _LONGEST_PRODUCT:
        return "near_one"
    if op.formula or not any(isinstance(each, tuple) for each in recipe.inputs[:index]):
        return recipe.data
    hides_nan = recipe.data == "nan" and _hides_terms(op)
    return "ordinary" if hides_nan or recipe.data in _FOR_THE_FIRST_INPUT else recipe.data


def _layouts(recipe: Recipe, count: int) -> tuple[str, ...]:
    if recipe.layout != "mixed":
        return (recipe.layout,) * count
    return tuple(("fortran", "C", LAYOUTS[-1], "reversed")[index % 4] for index in range(count))


def _fill(
    op: OpDef,
    attributes: dict[str, Any],
    rng: np.random.Generator,
    shape: tuple[int, ...],
    dtype: DType,
    data: str,
    layout: str,
) -> Array:
    if layout == "broadcast" and shape:
        axis = int(rng.integers(len(shape)))
        one = _fill(op, attributes, rng, (*shape[:axis], 1, *shape[axis + 1 :]), dtype, data, "C")
        return np.broadcast_to(one, shape).copy()
    if data != "kinks":
        return filled(rng, shape, dtype, data)
    if dtype not in FLOATS:
        return filled(rng, shape, dtype, "coarse")
    pool = around(_kinks_of(op, tuple(attributes.items())), dtype)
    return drawn_from(rng, int(np.prod(shape)), pool).astype(dtype).reshape(shape)


@cached_with_op
def _kinks_of(op: OpDef, items: tuple[tuple[str, Any], ...]) -> list[float]:
    assert op.formula is not None
    attributes = dict(items)
    scalars = [attributes[name] for name in op.formula.scalars]
    return kinks(op.formula.trace(attributes), len(op.inputs), scalars)
