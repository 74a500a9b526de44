"""A sum of products in Einstein's notation, as matrix products of two operands at a time."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opsreg.catalogue.linalg.contractions import axis_labels
from opsreg.core.dtypes import FLOATS, Array, compute_dtype

Labels: TypeAlias = tuple[int, ...]
Multiply: TypeAlias = Callable[[Array, Array], Array]
"""The product of two stacks of matrices."""


class Term(NamedTuple):
    """An array with a different label on each axis."""

    array: Array
    labels: Labels

    @classmethod
    def of(cls, xp: Any, x: Array, labels: Sequence[int]) -> "Term":
        """A view of x's diagonal, without the axes of size 1, which broadcast."""
        axes = [each for each in zip(labels, x.shape, x.strides, strict=True) if each[1] != 1]
        sizes = {label: size for label, size, _ in axes}
        if len(sizes) == len(axes):
            return cls(x.reshape(tuple(sizes.values())), tuple(sizes))
        strides = [sum(stride for own, _, stride in axes if own == label) for label in sizes]
        return cls(xp.lib.stride_tricks.as_strided(x, tuple(sizes.values()), strides), tuple(sizes))

    def sizes(self, labels: Sequence[int]) -> list[int]:
        return [self.array.shape[self.labels.index(x)] if x in self.labels else 1 for x in labels]

    def arranged(self, labels: Sequence[int]) -> Array:
        """A view with these axes, of size 1 where the term has none."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.array.transpose(order).reshape(self.sizes(labels))

    def summed_to(self, needed: set[int]) -> "Term":
        """Such a sum has no product for the BLAS to block, so floats add up in float64."""
        x, axes = self.array, tuple(i for i, label in enumerate(self.labels) if label not in needed)
        if not axes:
            return self
        total = x.sum(axis=axes, dtype=np.float64 if x.dtype in FLOATS else x.dtype)
        kept = tuple(label for label in self.labels if label in needed)
        return Term(total.astype(compute_dtype(x.dtype)), kept)


def labelled(xp: Any, xs: Sequence[Array], equation: str) -> tuple[list[Term], Labels]:
    """The operands as terms, and the labels of the output."""
    operands, output = axis_labels(equation, tuple(x.ndim for x in xs))
    return [Term.of(xp, *pair) for pair in zip(xs, operands, strict=True)], output


def contracted(xp: Any, terms: Sequence[Term], output: Labels, multiply: Multiply) -> Array:
    """The sum over all other labels. An axis that no term has gets size 1."""

    def needed(others: Sequence[Term]) -> set[int]:
        return set(output).union(*(term.labels for term in others))

    left = [term.summed_to(needed([*terms[:i], *terms[i + 1 :]])) for i, term in enumerate(terms)]
    for positions in _path(tuple((term.array.shape, term.labels) for term in left), output):
        chosen = [left.pop(position) for position in sorted(positions, reverse=True)]
        if len(chosen) == 2:
            left.append(_product(multiply, chosen[1], chosen[0], needed(left), output))
        else:
            left.append(_all_at_once(xp, chosen, needed(left)))
    return left[0].arranged(output)


@lru_cache(maxsize=256)
def _path(terms: tuple[tuple[tuple[int, ...], Labels], ...], output: Labels) -> list[Labels]:
    """Which terms to combine in turn. No result on the way is larger than an operand or output."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    known = sorted({label for _, labels in terms for label in labels})
    arguments: list[Any] = []
    for shape, labels in terms:
        arguments += [np.broadcast_to(0, shape), list(map(known.index, labels))]
    kept = [known.index(label) for label in output if label in known]
    return list(np.einsum_path(*arguments, kept, optimize="greedy")[0][1:])


def _all_at_once(xp: Any, terms: Sequence[Term], needed: set[int]) -> Term:
    """For terms of which any two would make too large a product."""
    known = sorted({label for term in terms for label in term.labels})
    kept, dtype = tuple(label for label in known if label in needed), terms[0].array.dtype
    arguments: list[Any] = []
    for array, labels in terms:
        arguments += [array, list(map(known.index, labels))]
    wide = np.float64 if dtype.kind == "f" else dtype
    return Term(xp.einsum(*arguments, list(map(known.index, kept)), dtype=wide).astype(dtype), kept)


def _product(multiply: Multiply, a: Term, b: Term, needed: set[int], output: Labels) -> Term:
    last = [label for label in output if (label in a.labels) != (label in b.labels)][-1:]
    if last and last[0] in a.labels:  # so that the result comes out in the output's order
        a, b = b, a
    batch = [label for label in a.labels if label in b.labels and label in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    # The larger operand decides the order of the summed axes, since it is the dearer to copy.
    larger = a if a.array.size >= b.array.size else b
    inner = [x for x in larger.labels if x in a.labels and x in b.labels and x not in needed]
    labels = (*batch, *rows, *columns)
    if not inner:
        return Term(a.arranged(labels) * b.arranged(labels), labels)
    z = multiply(_matrices(a, batch, rows, inner), _matrices(b, batch, inner, columns))
    return Term(z.reshape(a.sizes([*batch, *rows]) + b.sizes(columns)), labels)


def _matrices(term: Term, batch: list[int], rows: list[int], columns: list[int]) -> Array:
    """A stack of matrices that the BLAS can read. It is a view wherever the strides allow."""
    shape = (*term.sizes(batch), math.prod(term.sizes(rows)), math.prod(term.sizes(columns)))
    x = term.arranged([*batch, *rows, *columns]).reshape(shape)
    steps = [stride for size, stride in zip(shape[-2:], x.strides[-2:], strict=True) if size > 1]
    return x if not steps or min(steps) == x.itemsize else x.copy()
