"""Concatenation as PyTorch and ONNX Runtime do it, for models that rely on that."""

from collections.abc import Sequence
from typing import Any

from opsreg import ops
from opsreg.catalogue.composing import Tensor, is_open
from opsreg.catalogue.shape.slicing import joined, parts_line_up
from opsreg.core.dtypes import EVERY_DTYPE
from opsreg.core.rules import normal_axis, shapes_differ, with_dim
from opsreg.declaring import Attribute, Family, Input, TensorSpec

family = Family("loose_concat")


def _joined(xs: tuple[TensorSpec, ...], axis: int) -> TensorSpec:
    """An array that may yet be empty says nothing sure about the other axes."""
    rank = next((x for x in xs if 0 not in x.shape), xs[0]).rank
    axis = normal_axis(axis, rank)
    if any(x.size is None for x in xs):
        columns = zip(*(x.shape for x in xs if x.rank == rank and x.size != 0), strict=True)
        shape = tuple(dims[0] if len(set(dims)) == 1 else None for dims in columns)
        return TensorSpec(with_dim(shape or (None,) * rank, axis, None), xs[0].dtype)
    kept = _kept(xs, axis)
    parts_line_up(kept, axis)
    return joined(kept, axis)


def _kept(xs: Sequence[Any], axis: int) -> tuple[Any, ...]:
    first = next((x for x in xs if x.size), xs[0])
    others = with_dim(first.shape, axis, None)
    return tuple(x for x in xs if x.size or not shapes_differ(x.shape, others))


def _gradient(*arrays: Tensor, axis: int) -> list[Tensor]:
    *xs, g = arrays
    kept = [at for at, x in enumerate(xs) if _may_fit(x, g, axis)]
    parts = iter(ops.split(g, [xs[at].shape[axis] for at in kept], axis=axis))
    return [next(parts) if at in kept else None for at in range(len(xs))]


def _may_fit(x: Tensor, whole: Tensor, axis: int) -> bool:
    pairs: Any = zip(with_dim(x.shape, axis, 0), with_dim(whole.shape, axis, 0), strict=False)
    return x.ndim == whole.ndim and all(is_open(a) or is_open(b) or a == b for a, b in pairs)


family.declare(
    "_loose_concat",
    "`concat`, which skips an empty array whose other sizes differ from the rest's.",
    inputs=[Input("xs", EVERY_DTYPE, variadic=True)],
    dtype_of={"xs": "xs", "y": "xs"},
    attributes=[Attribute("axis", "axis", 0)],
    infer=_joined,
    kernel=lambda xp, *xs, axis: xp.concatenate(_kept(xs, axis), axis),
    gradient_rule=_gradient,
)
