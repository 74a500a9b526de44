"""Sums of products beyond `matmul`: einsum, products with chosen matrices, and determinants."""

import re
import string
from collections import Counter
from functools import lru_cache
from itertools import chain

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import INDEX_DTYPES
from opsreg.catalogue.composing import (
    Tensor,
    along,
    are_equal,
    as_dtype_of,
    at_least_as_wide,
    filled,
    is_one,
    positions,
    rounded_once,
    summed_like,
)
from opsreg.catalogue.derived_rules import declare_with_derived_rule
from opsreg.core.dtypes import FLOAT64, REALS, promote
from opsreg.core.rules import broadcast_shapes, broadcasts_conflict, shapes_differ
from opsreg.core.spec import Dim, Shape
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample, TensorSpec

family = Family("contractions")

_ELLIPSIS = "..."
_TERM = r"[A-Za-z]*(?:\.\.\.[A-Za-z]*)?"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")
_LABEL = re.compile(r"\.\.\.|\w")


def _terms(equation: str) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the output. An ellipsis is one label."""
    text = equation.replace(" ", "")
    if not _EQUATION.fullmatch(text):
        raise Mismatch("equation", "terms of letters, as in '...ij,jk->...ik'", repr(equation))
    left, arrow, right = text.partition("->")
    operands = [_LABEL.findall(term) for term in left.split(",")]
    counts = Counter(_LABEL.findall(left))
    # In ASCII, the ellipsis comes before every letter.
    implicit = sorted(label for label, count in counts.items() if count == 1 or label == _ELLIPSIS)
    return operands, _LABEL.findall(right) if arrow else implicit


@lru_cache(maxsize=256)
def axis_labels(
    equation: str, ranks: tuple[int, ...]
) -> tuple[tuple[tuple[int, ...], ...], tuple[int, ...]]:
    """A number for each axis of each operand and of the output. An ellipsis counts up to -1."""
    operands, output = _terms(equation)
    spares = [
        rank - len(term) + (_ELLIPSIS in term) for term, rank in zip(operands, ranks, strict=True)
    ]

    def numbered(term: list[str], spare: int) -> tuple[int, ...]:
        return tuple(n for x in term for n in (range(-spare, 0) if x == _ELLIPSIS else [ord(x)]))

    return tuple(map(numbered, operands, spares)), numbered(output, max(spares))


def equation_valid(xs: tuple[TensorSpec, ...], equation: str) -> None:
    """equation has a term for each operand, and its output has their labels, each at most once."""
    operands, output = _terms(equation)
    if len(operands) != len(xs):
        raise Mismatch("equation", f"{len(xs)} terms, one for each operand", repr(equation))
    known = {_ELLIPSIS}.union(*operands)
    if len(set(output)) != len(output) or not known.issuperset(output):
        raise Mismatch("equation", "an output of the operands' labels, each once", repr(equation))


def _labelled(labels: list[str], x: TensorSpec, argument: str) -> dict[str, Shape]:
    """The sizes that each label stands for in one operand."""
    spare = x.rank - len(labels) + (_ELLIPSIS in labels)
    if spare < 0 or (spare and _ELLIPSIS not in labels):
        raise Mismatch(argument, f"an axis for each of {''.join(labels)!r}", f"shape {x.shape}")
    rest: list[Dim] = list(x.shape)
    sizes: dict[str, Shape] = {}
    for label in labels:
        taken = tuple(rest.pop(0) for _ in range(spare if label == _ELLIPSIS else 1))
        if shapes_differ(sizes.setdefault(label, taken), taken):
            raise Mismatch(argument, f"one size on the axes of {label!r}", f"shape {x.shape}")
    return sizes


def _output_shape(xs: tuple[TensorSpec, ...], equation: str) -> Shape:
    operands, output = _terms(equation)
    sizes: dict[str, Shape] = {_ELLIPSIS: ()}
    for position, (labels, x) in enumerate(zip(operands, xs, strict=True)):
        for label, own in _labelled(labels, x, "xs").items():
            known = sizes.get(label, ())
            if broadcasts_conflict(known, own):
                actual = f"{own} in operand {position} of shape {x.shape}"
                raise Mismatch("xs", f"sizes {known} for {label!r}", actual)
            sizes[label] = broadcast_shapes(known, own)
    if sizes[_ELLIPSIS] and _ELLIPSIS not in output:
        raise Mismatch("equation", f"'...' in the output, for {sizes[_ELLIPSIS]}", repr(equation))
    return tuple(size for label in output for size in sizes[label])


def sizes_agree(xs: tuple[TensorSpec, ...], equation: str) -> None:
    """Each operand has the axes of its term, and a label's sizes broadcast between operands."""
    _output_shape(xs, equation)


def _contracted(xs: tuple[TensorSpec, ...], equation: str) -> TensorSpec:
    return TensorSpec(_output_shape(xs, equation), promote(*(x.dtype for x in xs)))


def _einsum_gradient(*inputs: Tensor, equation: str) -> tuple[Tensor, ...]:
    """That of each operand is the einsum of g with the others."""
    *xs, g = inputs
    terms, output = axis_labels(equation, tuple(x.ndim for x in xs))
    letters = dict(zip(dict.fromkeys(chain(*terms)), string.ascii_letters, strict=False))
    words = ["".join(letters[label] for label in term) for term in (output, *terms)]
    gradients = []
    for at, (x, own) in enumerate(zip(xs, words[1:], strict=True)):
        others = ",".join(words[: at + 1] + words[at + 2 :])
        sizes = dict(zip(own, x.shape, strict=True))
        kept = "".join(label for label, n in sizes.items() if label in others and not is_one(n))
        operands = at_least_as_wide(g, x), *xs[:at], *xs[at + 1 :]
        gradients.append(_fitted(ops.einsum(*operands, equation=f"{others}->{kept}"), kept, x, own))
    return tuple(gradients)


def _fitted(d: Tensor, kept: str, x: Tensor, own: str) -> Tensor:
    """d, whose labels are `kept`, repeated along the other axes of x, and put on its diagonals."""
    new = [axis for axis, label in enumerate(own) if label not in kept or label in own[:axis]]
    d = ops.expand_dims(d, new) if new else d
    for axis, label in enumerate(own):
        if label in own[:axis]:
            line = positions(x, x.shape[axis])
            is_diagonal = along(line, axis, x.ndim) == along(line, own.index(label), x.ndim)
            d = ops.select(is_diagonal, d, 0)
    if all(map(are_equal, d.shape, x.shape)):
        return d
    return summed_like(d + filled(d, list(x.shape), 0), x)


family.declare(
    "einsum",
    "A sum of products in Einstein's notation, as NumPy reads it. Integers wrap around.",
    inputs=[Input("xs", REALS, variadic=True)],
    dtype_of={"y": "xs"},
    attributes=[Attribute("equation", "str")],
    constraints=[equation_valid, sizes_agree],
    infer=_contracted,
    gradient_rule=_einsum_gradient,
    samples=[
        Sample((2, 3, 4), (4, 5), equation="...ij, jk -> ...ik"),
        Sample((3, 3, 2), equation="iij"),
        Sample((3,), (3, 4), (4,), equation="i,ij,j->"),
        Sample((2, 3), equation="ij->k", violates="equation_valid"),
        Sample((2, 3), (4,), equation="ij,j", violates="sizes_agree"),
    ],
)


@rounded_once
def _with_gathered_matrices(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor, *, transpose_weights: bool
) -> Tensor:
    equation = "mi,msji->msj" if transpose_weights else "mi,msij->msj"
    y = ops.einsum(x, ops.gather(weights, groups), equation=equation)
    return y if bias is None else y + ops.gather(bias, groups)


def _determinant_gradient(x: Tensor, g: Tensor) -> Tensor:
    """Unlike the kernel, it refuses a singular matrix."""
    x = as_dtype_of(x, FLOAT64)
    return (g * ops.matrix_determinant(x))[..., None, None] * ops.matrix_inverse(x).mT


_GROUPS = np.array([[0, 2], [2, 2], [1, 0]])

declare_with_derived_rule(
    family,
    "grouped_matmul",
    "y[m, s] = x[m] @ weights[groups[m, s]] + bias[groups[m, s]], as in a mixture of experts.",
    inputs=["x", "weights", Input("groups", INDEX_DTYPES), Input("bias", optional=True)],
    attributes=[Attribute("transpose_weights", "bool", False, "Swap the last two axes.")],
    shapes=lambda transpose_weights: {
        "x": "rows inner",
        "weights": "count columns inner" if transpose_weights else "count inner columns",
        "groups": "rows chosen",
        "bias": "count columns",
        "y": "rows chosen columns",
    },
    in_ops=_with_gathered_matrices,
    samples=[
        Sample((3, 4), (4, 4, 5), _GROUPS, (4, 5)),
        Sample((3, 4), (3, 2, 4), _GROUPS, None, transpose_weights=True),
    ],
)


family.declare(
    "matrix_determinant",
    "The determinant of each matrix in the last two axes.",
    inputs=["x"],
    shapes={"x": "*batch n n", "y": "*batch"},
    gradient=True,
    gradient_rule=_determinant_gradient,
    samples=[Sample((3, 3)), Sample((2, 3, 2, 2))],
)
