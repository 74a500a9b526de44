"""Makes an op's cases in one dtype from its recipes. The same seed gives the same cases."""

import itertools
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import LAYOUTS, Case
from opsreg.conformance.cases.data import around, converted, drawn_from, filled
from opsreg.conformance.cases.recipes import LARGE, Recipe, starting_points, variations
from opsreg.conformance.references.intervals import kinks
from opsreg.conformance.references.reference import run_reference
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS, Array, DType, DTypes, as_dtype
from opsreg.core.errors import OpError
from opsreg.core.opdef import Input, OpDef
from opsreg.core.registry import Registry, lookup
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.dispatch.binding import bind_attributes

_MOST_OUTPUT_ELEMENTS = 16 * LARGE
_FOR_THE_FIRST_INPUT = ("infinite", "masked", "offset")
"""An infinite weight or gain means nothing."""


def forward_of(op: OpDef, registry: Registry) -> OpDef:
    return lookup(registry, op.gradient_of) if op.gradient_of else op


def _dtype_attribute(op: OpDef) -> str | None:
    """The attribute that sets the dtype of an op that has no data to take it from."""
    names = [each.name for each in op.attributes if each.kind == "dtype"]
    return names[0] if names and all(part.host for part in op.inputs) else None


def _leading_input(op: OpDef) -> Input:
    return max(op.inputs, key=lambda part: (not part.host, not part.optional, len(part.dtypes)))


def declared_dtypes(op: OpDef, registry: Registry) -> DTypes:
    """The dtypes to test an op in: those of the most permissive input that it requires."""
    forward = forward_of(op, registry)
    if not forward.inputs or _dtype_attribute(forward):
        return forward.outputs[0].dtypes
    dtypes = _leading_input(forward).dtypes
    has_integer_gradient = op.formula is not None and op.align is not None
    if op.gradient_of and not has_integer_gradient:
        return DTypes(tuple(name for name in dtypes.names if name in FLOATS))
    return dtypes


@attrs.frozen
class Cases:
    op: OpDef
    dtype: DType
    registry: Registry
    seed: int = 0

    def generate(self, *, light: bool, large: bool, mixed_dtypes: bool) -> Iterator[Case]:
        forward = forward_of(self.op, self.registry)
        starts = [each for each in starting_points(forward) if self.valid(each, 0)]
        recipes = variations(forward, starts, light=light, large=large) if starts else ()
        for number, recipe in enumerate(recipes):
            if recipe.upstream != "upstream" and not self.op.gradient_of:
                continue
            case = self.valid(recipe, number) if mixed_dtypes or not recipe.mixed_dtypes else None
            if case is not None:
                yield case

    def valid(self, recipe: Recipe, number: int) -> Case | None:
        """The case, unless it is refused, too large, or has nothing in the dtype under test."""
        rng = np.random.default_rng([self.seed, zlib.crc32(self.op.name.encode()), number])
        if name := _dtype_attribute(self.op):
            recipe = recipe.with_attribute(name, self.dtype)
        recipe = self._with_codes_converted(recipe)
        try:
            case = self.forward(recipe, rng)
            sizes = [spec.size or 0 for spec in case.outputs]
            has_data = any(not part.host for part in case.slots)
            typed = case.arrays if has_data else [*case.arrays, *case.outputs]
            if max(sizes) > _MOST_OUTPUT_ELEMENTS or all(x.dtype != self.dtype for x in typed):
                return None
            if self.op.gradient_of:
                case = self._with_upstream(case, recipe, rng)
        except OpError:
            return None
        except Exception:  # a rule crashed, which running the case will report
            return None if self.op.gradient_of else self.forward(recipe, rng)
        return None if case.is_refused() else case

    def _with_codes_converted(self, recipe: Recipe) -> Recipe:
        """Integers given for the leading input are data, not indices, so they change dtype too."""
        op = forward_of(self.op, self.registry)
        pairs = list(zip(op.input_slots(len(recipe.inputs)), recipe.inputs, strict=True))
        given = next((x for part, x in pairs if part is _leading_input(op)), None)
        if not isinstance(given, np.ndarray) or given.dtype not in INTEGERS:
            return recipe

        def follows(part: Input, x: Any) -> bool:
            is_like_given = isinstance(x, np.ndarray) and x.dtype == given.dtype
            return is_like_given and not part.host and part.dtypes == _leading_input(op).dtypes

        inputs = (converted(x, self.dtype) if follows(part, x) else x for part, x in pairs)
        return attrs.evolve(recipe, inputs=tuple(inputs))

    def forward(self, recipe: Recipe, rng: np.random.Generator) -> Case:
        """The call of the forward op, valid or not."""
        op = forward_of(self.op, self.registry)
        attributes = bind_attributes(op, recipe.attributes)
        layouts = _layouts(recipe, len(recipe.inputs))
        inputs: list[Array] = []
        for index, (part, x) in enumerate(
            zip(op.input_slots(len(layouts)), recipe.inputs, strict=True)
        ):
            dtype = self._dtype_of(part, other=recipe.mixed_dtypes and index > 0)
            if isinstance(x, tuple):
                is_first = not any(isinstance(each, tuple) for each in recipe.inputs[:index])
                is_plain = not (op.formula or is_first) and recipe.data in _FOR_THE_FIRST_INPUT
                data = "ordinary" if is_plain else recipe.data
                x = _fill(op, attributes, rng, x, dtype, data, layouts[index])
            elif x is not None and x.dtype in FLOATS and dtype in (self.dtype, *FLOATS):
                x = converted(x, dtype)
            inputs.append(x)
        return Case(op, tuple(inputs), attributes, layouts)

    def _dtype_of(self, part: Input, *, other: bool) -> DType:
        preferred = [self.dtype, FLOAT32, as_dtype("int64"), as_dtype(part.dtypes.names[0])]
        if other and self.dtype in FLOATS:
            preferred.insert(0, FLOAT64 if self.dtype == FLOAT32 else FLOAT32)
        return next(dtype for dtype in preferred if dtype in part.dtypes)

    def _with_upstream(self, forward: Case, recipe: Recipe, rng: np.random.Generator) -> Case:
        """A random g, because a constant one hides both wrong indexing and softmax's gradient."""
        specs = forward.outputs
        if any(spec.size is None for spec in specs):
            specs = tuple(
                TensorSpec(y.shape, y.dtype) for y in run_reference(forward, self.registry)
            )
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
        return Case(self.op, (*forward.inputs, *upstream), forward.attributes, layouts)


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


@lru_cache(maxsize=64)
def _kinks_of(op: OpDef, items: tuple[tuple[str, Any], ...]) -> list[float]:
    assert op.formula is not None
    attributes = dict(items)
    scalars = [attributes[name] for name in op.formula.scalars]
    return kinks(op.formula.trace(attributes), len(op.inputs), scalars)
