"""Ops that make arrays, random ones included."""

import math
from typing import Annotated, Any, TypeAlias

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, filled, flat, recorded
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, NUMBERS, REALS, DType
from opsreg.core.opdef import Sample
from opsreg.core.rules import broadcasts_to, normal_axis
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import (
    INT32,
    ONE_VALUE,
    dtype_name,
    expect,
    ints,
    number,
    vector,
    whole,
    without_order,
)
from opsreg.nd4j.checks import ALIKE, Spec, in_range, listed, not_negative
from opsreg.nd4j.declaring import Function, Relay, form
from opsreg.nd4j.kinds import (
    Amount,
    Count,
    Data,
    Element,
    Filling,
    Float,
    Floats,
    FloatType,
    Host,
    Index,
    Ints,
    Listed,
    NumberType,
    Real,
    RealType,
    Scalar,
    Share,
    Sizes,
    Strings,
    Text,
)

_X = Sample((2, 3))
_SHAPE = np.array([2, 3])


def _sizes(shape: Any) -> Any:
    return np.array(ints(shape), INT64)


def _narrowest_integers(values: Ints) -> DType:
    return INT32 if max(map(abs, values)) < 2**31 else INT64


@form(Sample(integers=(1, 7, 2)), shapes={"y": "_"}, gives=REALS)
def _range(
    *maybe_bounds: Host, integers: Ints = (), floats: Floats = (), dtype: RealType | None = None
) -> Relay:
    """From (limit) or (start, limit, delta=1): as inputs, as integers or as floats."""
    # libnd4j's own tests pass whole arrays here, of which it reads the first element.
    given = [number("bounds", each.flat[:1]) for each in maybe_bounds] or [*(integers or floats)]
    name = "bounds" if maybe_bounds or not given else "integers" if integers else "floats"
    is_valid = bool(given) and all(map(math.isfinite, given))
    expect(is_valid, name, "a limit, and finite numbers", given)
    if dtype is None and maybe_bounds:
        dtype = maybe_bounds[0].dtype
    dtype = dtype or (_narrowest_integers(integers) if integers else FLOAT32)
    bounds = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
    start, limit, delta = (np.array(each).astype(dtype) for each in bounds)
    expect(delta != 0, name, f"a delta other than 0 in {dtype}", given)
    return Relay("range", start, limit, delta)


@form(Sample(start=1, stop=2, count=5), shapes={"y": "_count"})
def lin_space(start: float, stop: float, count: Count, *, dtype: RealType = FLOAT32) -> Relay:
    """Evenly spaced numbers, with the stop included."""
    return Relay("linspace", start=start, stop=stop, count=count, dtype=dtype)


@form(Sample(_SHAPE, value=1.5), Sample(_SHAPE, np.array(2.5)), gives=NUMBERS)
def fill(
    shape: Sizes,
    value_input: Filling = None,
    *,
    value: float | None = None,
    integer: int | None = None,
) -> Relay:
    """An array of one value: an input, a float32 or an int32."""
    if value_input is not None:
        filling = np.array(number("value", value_input), value_input.dtype)
    elif value is None and integer is not None:
        filling = np.array(integer, _narrowest_integers((integer,)))
    else:
        filling = np.array(number("value", None, value), FLOAT32)
    return Relay("fill", _sizes(shape), filling)


@form(Sample((2, 3), value=2), synonyms="filllike fill_like", outputs="y!", shapes=ALIKE)
def fill_as(x: Data, value: Element | None = None, *, integer: int | None = None) -> Any:
    """An array like x, of one value."""
    return filled(x, x.shape, number("value", None, integer if value is None else value))


_FILLED: Any = {"outputs": "y!", "shapes": ALIKE, "gives": "dtype x"}


@form(_X, **_FILLED)
def ones_as(x: Data, *, dtype: DType | None = None) -> Any:
    """Ones in the shape of x."""
    return filled(x, x.shape, 1, dtype)


@form(_X, synonyms="zeroslike zeros_like", **_FILLED)
def zeros_as(x: Data, *, dtype: DType | None = None) -> Any:
    """Zeros in the shape of x."""
    return filled(x, x.shape, 0, dtype)


@form(Sample(sizes=(-99, 2, 3, 2)), t="dtype", d="dtype", shapes={"y": "... _rows _columns"})
def eye(*maybe_sizes_inputs: Listed, sizes: Ints = (), dtype: NumberType = FLOAT32) -> Relay:
    """Identity matrices. The sizes are an optional order, rows, columns and then the batch."""
    given = sum((ints(each, name="sizes") for each in maybe_sizes_inputs), ())
    sizes = without_order(given or sizes)
    expect(bool(sizes), "sizes", "a number of rows", "none")
    expect(min(sizes) >= 0, "sizes", "0 or more", sizes)
    return Relay("band_mask", sizes[2:] + (sizes * 2)[:2], lowest=0, highest=0, dtype=dtype)


@form(Sample(rows=3, columns=4, diagonal=1), shapes={"y": "rows _columns"})
def tri(
    *, rows: Count, columns: Count | None = None, diagonal: int = 0, dtype: NumberType = FLOAT32
) -> Relay:
    """Ones on and below a diagonal."""
    shape = [rows, rows if columns is None else columns]
    return Relay("band_mask", shape, highest=diagonal, dtype=dtype)


def _onehot_patterns(axis: int, indices_rank: int) -> dict[str, str]:
    sizes, at = axis_names(indices_rank), normal_axis(axis, indices_rank + 1)
    return {"indices": " ".join(sizes), "y": " ".join([*sizes[:at], "_depth", *sizes[at:]])}


@form(
    Sample(np.array([[0, 2, -1]]), depth=3), i="axis depth", outputs="y!", shapes=_onehot_patterns
)
def onehot(
    indices: Real,
    depth: Count,
    on: Element = 1,
    off: Element = 0,
    *,
    axis: int = -1,
    dtype: NumberType = FLOAT32,
) -> Any:
    """`on` at each index along a new axis, and `off` elsewhere. An index may be out of range."""
    return ops.one_hot(indices, depth, np.array([off, on]).astype(dtype), axis=axis, from_end=False)


@form(
    Sample(np.array([[1, 3]]), width=4),
    i="width dtype",
    d="dtype",
    shapes={"lengths": "*batch", "y": "*batch _width"},
    gives=NUMBERS,
)
def sequence_mask(
    lengths: Index,
    width_input: Scalar = None,
    *,
    width: Count | None = None,
    dtype: NumberType = BOOL,
) -> Any:
    """True before each length, along a new last axis that is at least as long as all of them.

    When the width is an input, i0 is the dtype's code.
    """
    if width_input is not None and width is not None:
        dtype = np.dtype(dtype_name("width", width))
    lengths, least = as_dtype_of(lengths, INT64), whole("width", width_input, width or 0)
    expect(least >= 0, "width", "0 or more", least)
    steps = ops.range(0, ops.reduce_max(ops.concat(flat(lengths), np.array([least], INT64))), 1)
    return as_dtype_of(steps < lengths[..., None], dtype)


@form(
    Sample(np.array([[0, 1], [1, 2]]), _SHAPE, (2,)),
    shapes={
        "indices": "count rank",
        "shape": vector("rank"),
        "values": vector("count"),
        "default": ONE_VALUE,
    },
    dtype_of={"default y": "values"},
)
def compat_sparse_to_dense(indices: Index, shape: Sizes, values: Data, default: Data = None) -> Any:
    """The array that holds these values at these coordinates, and a default elsewhere."""
    if default is None:
        blank = filled(values, ints(shape), "" if values.dtype.hasobject else 0)
    else:
        blank = ops.broadcast_to(ops.reshape(default, ()), ints(shape))
    return ops.scatter_nd_update(blank, in_range(indices, ints(shape)), flat(values))


@form(
    Sample(np.array(["a b", "c"], object), np.array(" ", object)),
    outputs="coordinates pieces",
    cpu_only=True,
    shapes={"delimiter": ONE_VALUE, "coordinates pieces": "_"},
    dtype_of={"coordinates": "int64"},
)
def compat_string_split(strings: Strings, delimiter: Text) -> Any:
    """The pieces of each string, and their flattened coordinates: the string's, then a number."""
    parts, counts = ops.string_split(strings, delimiter=number("delimiter", delimiter))
    is_piece = sequence_mask(counts)
    coordinates = ops.reshape(ops.nonzero(is_piece).T, [-1])
    return coordinates, ops.compress(ops.reshape(parts, [-1]), ops.reshape(is_piece, [-1]))


# A seed of 0 is no seed, as in libnd4j. Forms with no place for one in `i` take it by name.
@form(Sample(_SHAPE, low=-1, high=2, seed=1), synonyms="distribution_uniform", i="dtype")
def randomuniform(
    shape: Sizes, low: float = 0, high: float = 1, *, dtype: RealType = FLOAT32, seed: int = 0
) -> Relay:
    """Numbers drawn evenly from low up to, but not including, high."""
    if dtype not in FLOATS:
        low, high = whole("low", None, low), whole("high", None, high)
    op = "random_uniform" if dtype in FLOATS else "draw_integers"
    return Relay(op, _sizes(shape), low=low, high=high, dtype=dtype, seed=seed or None)


@form(Sample(_SHAPE, seed=1), synonyms="randomnormal distribution_gaussian", i="")
def random_normal(
    shape: Sizes,
    *,
    mean: float = 0,
    deviation: Amount = 1,
    dtype: FloatType = FLOAT32,
    seed: int = 0,
) -> Relay:
    """Normally distributed numbers."""
    options = {"mean": mean, "scale": deviation, "dtype": dtype, "seed": seed or None}
    return Relay("random_normal", _sizes(shape), **options)


@form(Sample(_SHAPE, p=0.3, seed=1), synonyms="distribution_bernoulli", i="")
def random_bernoulli(
    shape: Sizes, *, p: Share = 0.5, dtype: NumberType = FLOAT32, seed: int = 0
) -> Relay:
    """1 with probability p, and otherwise 0."""
    return Relay("bernoulli", np.broadcast_to(p, _sizes(shape)), dtype=dtype, seed=seed or None)


@form(Sample(_SHAPE, rate=2, seed=1), i="", ranges={"rate": "(0, inf)"})
def random_exponential(
    shape: Sizes, *, rate: float = 1, dtype: FloatType = FLOAT32, seed: int = 0
) -> Relay:
    """Exponentially distributed numbers, whose mean is 1 / rate."""
    ones = np.broadcast_to(np.ones((), dtype), _sizes(shape))
    return Relay("draw_gamma", ones, np.array(rate), seed=seed or None)


def _declare_distribution(name: str, doc: str, quantile: Function, **options: Any) -> None:
    """`quantile` turns numbers drawn evenly from 0 to 1 into the distribution's."""

    # Without an input to trace, a seeded draw would be made once and kept as a constant.
    @form(Sample((), _SHAPE), name=name, listed=False, outputs="y!", **options)
    def draw(like: Float, shape: Listed, *, seed: int = 0, **parameters: Any) -> Any:
        even = recorded(like, "random_uniform", shape, dtype=FLOAT64, seed=seed or None)
        return as_dtype_of(quantile(even, **parameters), like.dtype)

    @form(
        Sample(_SHAPE, seed=1), name=name, doc=doc, i="", t=" ".join(options["defaults"]), **options
    )
    def distribution(
        shape: Sizes, *, dtype: FloatType = FLOAT32, seed: int = 0, **given: Any
    ) -> Relay:
        return Relay(draw, np.zeros((), dtype), _sizes(shape), seed=seed, **given)


def _truncated_quantile(even: Any, mean: float, deviation: float) -> Any:
    inside = math.erf(math.sqrt(2))
    return mean + deviation * ops.probit(0.5 + inside * (even - 0.5))


def _binomial_quantile(even: Any, trials: int, p: float) -> Any:
    """A binary search in the table of the CDF."""
    from scipy.special import bdtr  # slow to import

    bits = trials.bit_length()
    cdf = bdtr(np.arange(2**bits).clip(max=trials), trials, p)
    count = filled(even, even.shape, 0, INT64)
    for step in (2**bit for bit in reversed(range(bits))):
        count = ops.select(ops.gather(cdf, count + (step - 1)) <= even, count + step, count)
    return count


_NORMAL: Any = {"defaults": {"mean": 0.0, "deviation": 1.0}, "ranges": {"deviation": "[0, inf)"}}
_declare_distribution(
    "distribution_lognormal",
    "Numbers whose logarithms are normally distributed.",
    lambda even, mean, deviation: ops.exp(mean + deviation * ops.probit(even)),
    **_NORMAL,
)
_declare_distribution(
    "distribution_truncated",
    "Normally distributed numbers, given that they are within two deviations of the mean.",
    _truncated_quantile,
    **_NORMAL,
)
_declare_distribution(
    "distribution_binomial",
    "How many of the trials succeed, each with probability p.",
    _binomial_quantile,
    defaults={"trials": 1, "p": 0.5},
    ranges={"trials": "[0, 16777216]", "p": "[0, 1]"},
)

_PARAMETERS = np.array([0.5, 3.0], np.float32)


def _positive(x: Any, argument: str) -> Any:
    return ops.ensure(x, x > 0, argument=argument, expected="positive numbers")


@form(
    Sample(_SHAPE, _PARAMETERS, seed=1),
    outputs="y!",
    shapes={"alpha rate": "*#each"},
    gives="dtype alpha",
)
def random_gamma(
    shape: Sizes, alpha: Float, rate: Float = None, *, seed: int = 0, dtype: RealType | None = None
) -> Any:
    """Numbers from gamma distributions. The shape of the parameters is appended to the shape."""
    each = (alpha if rate is None else alpha * rate).shape
    alphas = ops.broadcast_to(_positive(alpha, "alpha").astype(FLOAT64), ints(shape) + each)
    rates = 1.0 if rate is None else _positive(rate, "rate")
    return as_dtype_of(ops.draw_gamma(alphas, rates, seed=seed or None), dtype or alpha.dtype)


@form(Sample(_SHAPE, _PARAMETERS, seed=1), outputs="y!", gives="dtype mean")
def random_poisson(
    shape: Sizes, mean: Float, *, seed: int = 0, dtype: RealType | None = None
) -> Any:
    """Counts from Poisson distributions. The shape of the means is appended to the shape."""
    means = ops.broadcast_to(not_negative(mean, "mean").astype(FLOAT64), ints(shape) + mean.shape)
    return as_dtype_of(ops.draw_poisson(means, seed=seed or None), dtype or mean.dtype)


@form(
    Sample((2, 3), np.array(4), seed=1),
    i="batch_axis dtype",
    shapes=lambda batch_axis: {"logits classes": "_ batch" if batch_axis % 2 else "batch _"},
    ranges={"batch_axis": "[-2, 1]"},
    outputs="classes!",
)
def random_multinomial(
    logits: Float, count: Scalar, *, batch_axis: int = -1, dtype: RealType = INT64, seed: int = 0
) -> Any:
    """Classes drawn by their logits. The draws replace the classes on the other axis."""
    is_transposed = batch_axis % 2 == 1
    rows, size = logits.T if is_transposed else logits, whole("count", count)
    expect(size >= 0, "count", "0 or more", size)
    expect(rows.shape[1] > 0, "logits", "one class or more", f"shape {logits.shape}")
    drawn = ops.multinomial(rows, sample_size=size, dtype=INT64, seed=seed or None)
    return as_dtype_of(drawn.T if is_transposed else drawn, dtype)


@form(
    Sample((2,), _PARAMETERS, _SHAPE, seed=1),
    outputs="y!",
    shapes={"x weights": "*options"},
    gives="x",
)
def choice(x: Real, weights: Float, shape: Sizes = None, *, seed: int = 0) -> Any:
    """Elements of x, drawn with chances in proportion to the weights, in a shape or else in x's."""
    sizes, weights = ints(shape, x.shape), flat(weights).astype(FLOAT64)
    expect(weights.shape[0] > 0, "x", "an element to choose", f"shape {x.shape}")
    is_valid = (weights >= 0) & (ops.reduce_sum(weights) > 0) & (weights < math.inf)
    weights = ops.ensure(weights, is_valid, argument="weights", expected="probabilities")
    drawn = ops.multinomial(ops.log(weights)[None], sample_size=math.prod(sizes), seed=seed or None)
    return ops.reshape(ops.gather(flat(x), drawn), sizes)


@form(Sample((5, 2), seed=1), i="", outputs="y!", shapes=ALIKE)
def random_shuffle(x: Data, *, seed: int = 0) -> Any:
    """x with its rows in a random order."""
    return ops.shuffle(x, seed=seed or None) if x.ndim else x


@form(Sample((4, 5), _SHAPE, seed=1), outputs="y!")
def random_crop(x: Data, shape: Sizes, *, seed: int = 0) -> Any:
    """A box of x with this shape, at a random place."""
    return ops.crop_at_random(x, ints(shape), seed=seed or None)


def _is_kept(x: Any, noise_shape: Any, keep: float, seed: int | None) -> Any:
    shape = ints(noise_shape, x.shape)
    return ops.bernoulli(filled(x, shape, keep, FLOAT64), dtype=BOOL, seed=seed)


def noise_broadcasts(x: TensorSpec, noise_shape: Spec) -> None:
    """The noise shape broadcasts to that of x."""
    shape = listed("noise_shape", noise_shape)
    fits = min(shape, default=0) >= 0 and broadcasts_to(shape, x.shape)
    expect(fits, "noise_shape", f"a shape that broadcasts to {x.shape}", shape)


Kept: TypeAlias = Annotated[float, "(0, 1]"]


@form(
    Sample((2, 3), keep=0.5, seed=1),
    Sample((2, 3), np.array([2]), keep=0.5, violates="noise_broadcasts"),
    synonyms="dropout_inverted",
    own_bp=True,
    constraints=[noise_broadcasts],
    shapes=ALIKE,
)
def dropout(x: Float, noise_shape: Listed = None, *, seed: int = 0, keep: Kept) -> Any:
    """x / keep with probability keep, and otherwise 0. Without a seed each call differs."""
    return ops.select(_is_kept(x, noise_shape, keep, seed or None), x / keep, 0)


@form(Sample((2, 3), keep=0.5, a=2, seed=1), outputs="z", shapes={"x z": "*shape"}, own_bp=True)
def alpha_dropout(
    x: Float, *, seed: int = 0, keep: Kept, a: float = 1, b: float = 0, c: float = 0
) -> Any:
    """a * x + b with probability keep, and otherwise a * c + b."""
    return a * ops.select(_is_kept(x, None, keep, seed or None), x, c) + b


@form(Sample((2, 3), (2, 3), p=0.5, seed=1), shapes={"x y z": "*shape"})
def probablistic_merge(x: Real, y: Real, *, seed: int = 0, p: Share) -> Any:
    """y with probability p, and otherwise x. The spelling is ND4J's."""
    return ops.select(_is_kept(x, None, p, seed or None), as_dtype_of(y, x.dtype), x)


def seed_is_given(seed: int, keep: float) -> None:
    """The seed is not 0, unless everything is kept."""
    expect(seed != 0 or keep == 1, "seed", "the forward call's seed, which cannot be 0", seed)


_BACK: Any = {
    "shapes": {"x g": "*shape"},
    "gives": "g",
    "constraints": [noise_broadcasts, seed_is_given],
}


@form(Sample((2, 3), (2, 3), np.array([3]), keep=0.5, seed=1), **_BACK)
def dropout_bp(x: Float, g: Float, noise_shape: Listed = None, *, seed: int, keep: Kept) -> Any:
    """g / keep where `dropout` with the same seed keeps x, and otherwise 0."""
    return ops.select(_is_kept(x, noise_shape, keep, seed), g / keep, 0)


@form(Sample((2, 3), (2, 3), np.array([3]), keep=0.5, a=2, seed=1), **_BACK)
def alpha_dropout_bp(
    x: Float, g: Float, noise_shape: Listed = None, *, seed: int, keep: Kept, a: float
) -> Any:
    """The gradient of a * x + b where x is kept, and of a constant elsewhere."""
    return ops.select(_is_kept(x, noise_shape, keep, seed), g * a, 0)
