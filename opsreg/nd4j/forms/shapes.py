"""Ops that change or report a shape, and that join and split arrays."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    along,
    as_dtype_of,
    axes_in_range,
    flat,
    in_one_dtype,
    merged_last,
    move_axis,
    positions,
)
from opsreg.core.dtypes import EVERY_DTYPE, INT64, REALS, promote
from opsreg.core.opdef import Input, Sample
from opsreg.core.rules import (
    axis_in_range,
    broadcasts_conflict,
    broadcasts_to,
    differ,
    normal_axes,
    normal_axis,
    shapes_differ,
)
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import as_array
from opsreg.nd4j.arguments import (
    C_ORDER,
    F_ORDER,
    LIST,
    axes_within,
    expect,
    ints,
    whole,
    without_order,
)
from opsreg.nd4j.calls import REARRANGEMENTS
from opsreg.nd4j.checks import Spec, dtypes_mix, listed, one_size
from opsreg.nd4j.declaring import form, respell, vjp
from opsreg.nd4j.kinds import (
    Data,
    Float,
    Host,
    Index,
    IntegerType,
    Ints,
    Listed,
    Positive,
    Scalar,
    Sizes,
)

_X = Sample((2, 3))
_MIXING = Sample(np.ones(2), np.ones(2, np.complex64), violates="dtypes_mix")


def size_is_kept(x: TensorSpec, shape: Spec, sizes: Ints) -> None:
    """The new shape holds the elements of x, with at most one -1."""
    name = "sizes" if shape is None else "shape"
    target = listed(name, shape, without_order(sizes))
    is_shape = min(target, default=0) >= -1 and target.count(-1) <= 1
    expect(is_shape, name, "sizes of 0 or more, and at most one -1", target)
    if x.size is not None:
        rest = math.prod(n for n in target if n != -1)
        fits = x.size % rest == 0 if -1 in target and rest else x.size == rest
        expect(fits, name, f"a shape for the {x.size} elements of x of shape {x.shape}", target)


@form(Sample((2, 3), sizes=(-99, 3, -1)), Sample((2, 3), np.array([6])), constraints=[size_is_kept])
def reshape(x: Data, shape: Listed = None, *, sizes: Ints = ()) -> Any:
    """x in another shape, in which one size may be -1. A memory order before them is ignored."""
    target = ints(shape, without_order(sizes))
    if 0 in target and -1 in target:
        spare = math.prod(n for n in x.shape if n) // math.prod(n for n in target if n > 0)
        target = tuple(spare if n == -1 else n for n in target)
    return ops.reshape(x, target)


@form(
    Sample((2, 3), (3, 2)), synonyms="reshape_as", shapes={"y z": "*shape"}, constraints=[one_size]
)
def reshapeas(x: Data, y: Data) -> Any:
    """x in the shape of y."""
    return ops.reshape(x, y.shape)


def perm_is_permutation(x: TensorSpec, perm: Ints) -> None:
    """perm is empty, or names each axis of x once."""
    if perm and x.rank:
        expect(len(perm) == x.rank, "perm", f"{x.rank} axes, for x of shape {x.shape}", perm)
        normal_axes(perm, x.rank, "perm")


@form(Sample((2, 3, 4), perm=(2, 0, 1)), twin="permute", constraints=[perm_is_permutation])
def transpose(x: Data, perm: Ints = ()) -> Any:
    """x with its axes in this order, or else reversed."""
    return ops.transpose(x, perm=perm or None) if x.ndim else x


@form(Sample((2, 3), axis=-1))
def expand_dims(x: Data, axis_input: Scalar = None, *, axis: int | None = None) -> Any:
    """x with a new axis of size 1."""
    axis = whole("axis", axis_input if axis is None else None, axis)
    return ops.expand_dims(x, [normal_axis(axis, x.ndim + 1)])


@form(Sample((2, 1, 3)))
def squeeze(x: Data, axes_input: Listed = None, *, axes: Ints = ()) -> Any:
    """x without those of these axes that have size 1. No axes means all."""
    chosen = axes_within(x.ndim, axes or ints(axes_input, name="axes"))
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in chosen])


def x_broadcasts(x: TensorSpec, shape: TensorSpec) -> None:
    """x broadcasts to the shape."""
    target = listed("shape", shape)
    expected = f"one that x of shape {x.shape} broadcasts to"
    expect(broadcasts_to(x.shape, target), "shape", expected, target)


@form(Sample((3,), np.array([2.0, 3.0])), constraints=[x_broadcasts])
def broadcast_to(x: Data, shape: Sizes) -> Any:
    """x broadcast to a shape."""
    return ops.broadcast_to(x, ints(shape))


@form(
    Sample((3,), shape=(2, 3)),
    own_bp=True,
    shapes={"x": "*#shape", "y": "*shape"},
    ranges={"shape": "[0, inf)"},
)
def tile_to_shape(x: Data, *, shape: Ints = ()) -> Any:
    """x broadcast to a shape."""
    return ops.broadcast_to(x, shape)


def _spread_patterns(shape: Ints) -> dict[str, str]:
    name = "shape" if shape else "spread"
    return {"x": f"*#{name}", "g": f"*{name}"}


@form(Sample((3,), (2, 3)), outputs="y", shapes=_spread_patterns, gives="x")
def tile_to_shape_bp(x: Float, g: Float, *, shape: Ints = ()) -> Any:
    """g, summed to the shape of x."""
    return ops.broadcast_to_bp(x, g.shape, g)


def a_repeat_for_each_axis(x: TensorSpec, repeats_input: Spec, repeats: Ints) -> None:
    """There is a count of 0 or more for each axis of x."""
    counts = repeats if len(repeats) == x.rank else listed("repeats", repeats_input, repeats)
    fits = len(counts) == x.rank and min(counts, default=0) >= 0
    expect(fits, "repeats", f"{x.rank} counts of 0 or more, for x of shape {x.shape}", counts)


@form(Sample((2, 3), repeats=(2, 1)), constraints=[a_repeat_for_each_axis])
def tile(x: Data, repeats_input: Listed = None, *, repeats: Ints = ()) -> Any:
    """x repeated as a whole along each axis."""
    return ops.tile(x, repeats if len(repeats) == x.ndim else ints(repeats_input, repeats))


def a_count_for_each_element(x: TensorSpec, counts_and_axis: Ints) -> None:
    """The axis is one of x, and has one count of 0 or more, or one for each element."""
    name, counts = "counts_and_axis", counts_and_axis[:-1]
    expect(bool(counts_and_axis), name, "counts and an axis", counts_and_axis)
    size = x.shape[normal_axis(counts_and_axis[-1], x.rank, name)]
    fits = (len(counts) == 1 or not differ(len(counts), size)) and min(counts, default=0) >= 0
    expect(fits, name, f"1 or {size} counts of 0 or more before the axis", counts)


@form(Sample((2, 3), counts_and_axis=(2, 1)), constraints=[a_count_for_each_element])
def repeat(x: Data, *, counts_and_axis: Ints) -> Any:
    """Each element along an axis repeated: by one count, or by one for each. The axis is last."""
    return ops.repeat_elements(x, counts=counts_and_axis[:-1], axis=counts_and_axis[-1])


_AXIS = Input("axis", REALS, host=True)


def _axis_from_last_input(inputs: list[Any], named: dict[str, Any]) -> None:
    if named.pop("axis_is_input", False) and inputs:
        last = inputs.pop()
        axis = last.contents if isinstance(last, TensorSpec) else as_array(_AXIS, last)
        expect(axis.dtype in _AXIS.dtypes, "axis", "a number", axis.dtype)
        named["axis"] = whole("axis", axis)


def parts_line_up(xs: tuple[TensorSpec, ...], axis: int) -> None:
    """The arrays that are not empty have one shape apart from the axis."""
    parts = [(at, x) for at, x in enumerate(xs) if x.size]
    if not parts:
        return
    model = parts[0][1].shape or (1,)
    joined = normal_axis(axis, len(model))
    others = [None if each == joined else n for each, n in enumerate(model)]
    for at, x in parts:
        fits = not shapes_differ(x.shape or (1,), tuple(others))
        expect(fits, f"xs[{at}]", f"shape {model} apart from axis {axis}", f"shape {x.shape}")


@form(
    Sample((2, 3), (2, 1), axis=1),
    _MIXING,
    constraints=[dtypes_mix("xs"), parts_line_up],
    synonyms="ParallelConcat concat_v2 concatv2",
    b="axis_is_input",
    choices={"axis_is_input": [False]},
    rearrange=_axis_from_last_input,
    gives=EVERY_DTYPE,
)
def concat(*xs: Data, axis: int = 0, axis_is_input: bool = False) -> Any:
    """The arrays joined along an axis. Scalars count as vectors, and empty arrays are skipped.

    With b0, `nd4j.execute` reads the axis from the last input, which in `concat_bp` follows g.
    """
    parts = [x if x.ndim else x[None] for x in xs]
    return ops.concat(*in_one_dtype([x for x in parts if 0 not in x.shape] or parts), axis=axis)


REARRANGEMENTS[vjp(concat)] = _axis_from_last_input


@form(
    Sample((2, 3), (4,), order=F_ORDER),
    _MIXING,
    choices={"order": [C_ORDER, F_ORDER]},
    shapes={"xs": "...", "y": "_"},
    constraints=[dtypes_mix("xs")],
)
def flatten(*xs: Data, order: int = C_ORDER) -> Any:
    """The arrays flattened in C order (99) or F order (102), and joined."""
    return ops.concat(*(flat(x if order == C_ORDER else x.T) for x in in_one_dtype(xs)))


respell(__name__, "stack", "stack pack Pack")
respell(__name__, "unstack", "unstack unpack")


@form(
    Sample((2, 3), (2, 3)),
    _MIXING,
    shapes={"xs": "*shape", "y": "_ *shape"},
    constraints=[dtypes_mix("xs")],
)
def parallel_stack(*xs: Data) -> Any:
    """The arrays joined along a new first axis."""
    return ops.stack(*xs)


def _array_before_axis(inputs: list[Any], named: dict[str, Any]) -> None:
    if len(inputs) == 2 and np.size(inputs[0]) == 1 and np.size(inputs[1]) != 1:
        inputs.reverse()


@form(Sample((2, 4), parts=2, axis=1), i="parts axis", outputs="*ys", rearrange=_array_before_axis)
def split(x: Data, axis: int = 0, *, parts: Positive) -> Any:
    """x in equal parts. `nd4j.execute` also takes the inputs as (axis, x)."""
    return ops.split(x, parts=parts, axis=axis)


@form(Sample((2, 5), np.array([2, -1]), axis=1), outputs="*ys")
def split_v(x: Data, sizes: Listed, axis: int = 0) -> Any:
    """x in parts of these sizes, of which one may be -1 for the rest."""
    axis, given = normal_axis(axis, x.ndim), ints(sizes, name="sizes")
    rest = x.shape[axis] - sum(given) - 1
    parts = [rest if size == -1 else size for size in given]
    fits = given.count(-1) <= 1 and min(parts, default=-1) >= 0 and sum(parts) == x.shape[axis]
    expect(fits, "sizes", f"sizes that add up to {x.shape[axis]}, the size of axis {axis}", given)
    return ops.split(x, parts, axis=axis)


@form(Sample((2, 3, 2), axes=(0, 2)), outputs="*ys", constraints=[axes_in_range])
def tear(x: Data, *, axes: Ints) -> Any:
    """The pieces that span these axes: one for each position on the others."""
    spanned = sorted(normal_axes(axes, x.ndim))
    lines = merged_last(x, spanned)
    shape = [math.prod(lines.shape[:-1]), *(x.shape[axis] for axis in spanned)]
    expect(shape[0] > 0, "x", "one piece or more", f"shape {x.shape}")
    return ops.unstack(ops.reshape(lines, shape))


@form(Sample((2,), (3,)), outputs="*grids", gradient=False, shapes={"xs": "..."}, gives=EVERY_DTYPE)
def meshgrid(*xs: Data, swap: bool = True) -> Any:
    """A grid for each flattened input. With `swap`, the first runs along axis 1."""
    axes = [1, 0, *range(2, len(xs))] if swap and len(xs) > 1 else range(len(xs))
    shape = [math.prod(xs[axis].shape) for axis in axes]
    lines = (along(x, axis, len(xs)) for x, axis in zip(xs, axes, strict=True))
    return tuple(ops.broadcast_to(line, shape) for line in lines)


def _declare_depth_move(name: str, channels: str, scale: str) -> None:
    doc = f"`{name}` in DCR order, with the channels first or last."

    def patterns(channels_last: bool) -> dict[str, str]:
        layout = "n {1} {0}" if channels_last else "n {0} {1}"
        y = layout.format(channels, f"h{scale}block_size w{scale}block_size")
        return {"x": layout.format("c", "h w"), "y": y}

    @form(
        Sample((1, 4, 2, 4), block_size=2, channels_last=True), name=name, doc=doc, shapes=patterns
    )
    def move(x: Data, *, block_size: Positive, channels_last: bool = False) -> Any:
        axis = 3 if channels_last else 1
        return move_axis(getattr(ops, name)(move_axis(x, axis, 1), block_size=block_size), 1, axis)


_declare_depth_move("space_to_depth", "c*block_size*block_size", "//")
_declare_depth_move("depth_to_space", "c//block_size//block_size", "*")

_MARGINS = np.array([[1, 1], [0, 2]])


def _margin_sums(name: str, margins: TensorSpec) -> list[int]:
    values = listed(name, margins)
    expect(min(values) >= 0, name, "0 or more", values)
    return [sum(values[:2]), sum(values[2:])]


def blocks_cover_image(x: TensorSpec, pads: TensorSpec, block_size: int) -> None:
    """The padded height and width are multiples of block_size."""
    for size, more in zip(x.shape[1:3], _margin_sums("pads", pads), strict=True):
        fits = not isinstance(size, int) or (size + more) % block_size == 0
        expected = f"a padded height and width divisible by {block_size}"
        expect(fits, "x", expected, f"shape {x.shape}")


def batch_makes_blocks(x: TensorSpec, crops: TensorSpec, block_size: int) -> None:
    """The batch is a multiple of block_size squared, and the crops are within the image."""
    fits = not isinstance(x.shape[0], int) or x.shape[0] % block_size**2 == 0
    expect(fits, "x", f"a batch divisible by {block_size**2}", f"shape {x.shape}")
    for size, less in zip(x.shape[1:3], _margin_sums("crops", crops), strict=True):
        if isinstance(size, int):
            expect(less <= size * block_size, "crops", f"at most {size * block_size} in all", less)


@form(
    Sample((1, 2, 2, 3), _MARGINS, block_size=2),
    shapes={"x": "n h w c", "pads": "2 2", "y": "n*block_size*block_size _ _ c"},
    constraints=[blocks_cover_image],
)
def space_to_batch(x: Data, pads: Host, *, block_size: Positive) -> Any:
    """`space_to_batch_nd` for square blocks of NHWC images."""
    return ops.space_to_batch_nd(x, [block_size] * 2, np.reshape(ints(pads), (2, 2)))


@form(
    Sample((4, 2, 2, 3), _MARGINS, block_size=2),
    shapes={"x": "n h w c", "crops": "2 2", "y": "n//block_size//block_size _ _ c"},
    constraints=[batch_makes_blocks],
)
def batch_to_space(x: Data, crops: Host, *, block_size: Positive) -> Any:
    """`batch_to_space_nd` for square blocks of NHWC images."""
    return ops.batch_to_space_nd(x, [block_size] * 2, np.reshape(ints(crops), (2, 2)))


@form(_X, synonyms="shape", i="dtype", outputs="shape", shapes={"x": "...", "shape": "_"})
def shape_of(x: Data, *, dtype: IntegerType = INT64) -> Any:
    """The shape of x."""
    return ops.shape_of(x).astype(dtype)


@form(
    Sample((2, 3), (4,)),
    synonyms="shape_n",
    outputs="*shapes",
    shapes={"xs": "...", "shapes": "_"},
    gives="int64",
)
def shapes_of(*xs: Data) -> Any:
    """The shape of each input."""
    return tuple(map(ops.shape_of, xs))


@form(_X, outputs="rank", shapes={"x": "...", "rank": ""}, gives="int32")
def rank(x: Data) -> Any:
    """The number of axes, as an int32 scalar."""
    return np.array(x.ndim, np.int32)


@form(
    Sample((2, 3), axis=-1),
    outputs="size",
    shapes={"x": "...", "size": ""},
    gives="int64",
    constraints=[axis_in_range()],
)
def size_at(x: Data, *, axis: int) -> Any:
    """The length of one axis."""
    return np.array(x.shape[axis], INT64)


def shapes_broadcast(a: TensorSpec, b: TensorSpec) -> None:
    """a and b are shapes that broadcast together."""
    first, second = listed("a", a), listed("b", b)
    for name, sizes in (("a", first), ("b", second)):
        expect(min(sizes, default=0) >= 0, name, "sizes of 0 or more", sizes)
    fits = not broadcasts_conflict(first, second)
    expect(fits, "b", f"sizes that broadcast with {first}", second)


@form(
    Sample(np.array([2.0, 1]), np.array([3.0])),
    outputs="shape",
    shapes={"shape": "_"},
    gives="a b",
    constraints=[shapes_broadcast],
)
def broadcast_dynamic_shape(a: Listed, b: Listed) -> Any:
    """The shape that two shapes broadcast to."""
    return np.array(np.broadcast_shapes(ints(a), ints(b)), promote(a.dtype, b.dtype))


@form(
    Sample(np.array([2.0, 3, 4]), np.array([1])),
    b="keepdims as_matrix",
    outputs="reduced",
    shapes={"reduced": "_"},
    gives="int64",
)
def evaluate_reduction_shape(
    shape: Sizes, axes: Listed, *, keepdims: bool = False, as_matrix: bool = False
) -> Any:
    """The shape that a reduction leaves. With `as_matrix` it has two axes at least."""
    sizes = ints(shape)
    chosen = normal_axes(ints(axes, name="axes"), len(sizes)) or range(len(sizes))
    left = [1 if i in chosen else n for i, n in enumerate(sizes) if keepdims or i not in chosen]
    if as_matrix and len(left) < 2:
        left = [1, *left] if 0 in chosen else [*left, 1]
        left += [1] * (2 - len(left))
    return np.array(left, INT64)


@form(
    Sample(np.array([2, 0, 1])), synonyms="InvertPermutation", outputs="inverse", shapes={"p": LIST}
)
def invert_permutation(p: Index) -> Any:
    """The permutation that undoes p."""
    values, order = ops.top_k(flat(p), flat(p).shape[0], largest=False)
    is_whole = values == as_dtype_of(positions(p, values.shape[0]), p.dtype)
    order = ops.ensure(order, is_whole, argument="p", expected="each position once")
    return ops.reshape(as_dtype_of(order, p.dtype), p.shape)
