"""Shape arithmetic and checks that declarations share.

A check passes when a name or an unknown size leaves it open. It runs again on the actual sizes.
"""

from collections.abc import Callable, Container, Iterable
from itertools import zip_longest

import attrs

from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Constraint, Rule
from opsreg.core.spec import Dim, Shape, TensorSpec, element_count


def differ(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def exceeds(a: Dim, b: Dim) -> bool:
    """Whether one dimension is known to be larger than another."""
    return isinstance(a, int) and isinstance(b, int) and a > b


def shapes_differ(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def unknown(rank: int) -> Shape:
    return (None,) * rank


def product(dims: Iterable[Dim]) -> Dim:
    """The product of dimensions. A name times 1 is that name."""
    factors = [dim for dim in dims if dim != 1]
    return factors[0] if len(factors) == 1 else element_count(factors)


def with_dim(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    axis %= len(shape)
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def reduced_shape(shape: Shape, axes: Container[int], keepdims: bool) -> Shape:
    """`shape` without these axes, which are counted from 0, or with 1 in their place."""
    if keepdims:
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy broadcasts these to. They must not conflict."""
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(map(_broadcast_dim, columns))[::-1]


def _broadcast_dim(dims: tuple[Dim, ...]) -> Dim:
    for dim in dims:
        if isinstance(dim, int) and dim != 1:
            return dim
    names = {dim for dim in dims if not isinstance(dim, int)}
    return 1 if not names else names.pop() if len(names) == 1 else None


def broadcasts_conflict(a: Shape, b: Shape) -> bool:
    return any(differ(m, n) and 1 not in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether `shape` may broadcast to `target` from the right, leaving `target` as it is."""
    if shape == target[len(target) - len(shape) :]:
        return True
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and not any(dim != 1 and differ(dim, n) for dim, n in pairs)


def require_broadcast_to(argument: str, shape: Shape, target: Shape) -> None:
    if not broadcasts_to(shape, target):
        raise Mismatch(argument, f"a shape that broadcasts to {target}", f"shape {shape}")


def normal_axis(axis: int, rank: int, argument: str = "axis") -> int:
    """A NumPy axis, counted from 0."""
    if not -rank <= axis < rank:
        expected = f"an axis from {-rank} to {rank - 1}" if rank else "no axis"
        raise Mismatch(argument, f"{expected} for rank {rank}", axis)
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int, argument: str = "axes") -> tuple[int, ...]:
    given = tuple(axes)
    normal = tuple(normal_axis(axis, rank, argument) for axis in given)
    if len(set(normal)) != len(normal):
        raise Mismatch(argument, "each axis at most once", given)
    return normal


def like(name: str) -> Rule:
    """The shape rule of an op whose output has the shape and dtype of one input."""
    return Rule(lambda **given: TensorSpec(given[name].shape, given[name].dtype), (name,))


def constraint(
    name: str, doc: str, needs: Iterable[str], check: Callable[..., object]
) -> Constraint:
    """A constraint whose `check` takes the arguments named in `needs` by position."""
    return Constraint(name, doc, Rule(lambda **given: check(*given.values()), tuple(needs)))


def named(name: str) -> Callable[[Callable[..., bool | None]], Constraint]:
    """Makes a function a constraint that errors and schemas call by another name."""
    return lambda check: attrs.evolve(Constraint.of(check), name=name)


def axis_in_range(axis: str = "axis", of: str = "x") -> Constraint:
    def check(value: int, spec: TensorSpec) -> None:
        normal_axis(value, spec.rank, axis)

    return constraint(f"{axis}_in_range", f"{axis} is an axis of {of}.", [axis, of], check)


def inputs_broadcast(*names: str) -> Constraint:
    def check(*specs: TensorSpec) -> None:
        shape: Shape = ()
        for name, spec in zip(names, specs, strict=True):
            if broadcasts_conflict(shape, spec.shape):
                raise Mismatch(name, f"a shape that broadcasts with {shape}", f"shape {spec.shape}")
            shape = broadcast_shapes(shape, spec.shape)

    return constraint("inputs_broadcast", f"{', '.join(names)} broadcast together.", names, check)
