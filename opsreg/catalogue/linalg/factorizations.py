"""Solvers and factorizations. Matrices are the last two axes, and the work is done in float64."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor, rounded_once
from opsreg.catalogue.linalg import factorization_gradients as rules
from opsreg.declaring import Attribute, Family, Output, Sample

family = Family("factorizations")

_TALL = np.array([[2.0, -1.0, 0.5], [1.0, 3.0, -0.25], [-4.0, 0.75, 1.5], [0.5, 1.0, 5.0]])
_SQUARES = np.array([_TALL[:3], _TALL[1:]])
_DEFINITE = np.array([[4.0, 1.0, -0.5], [1.0, 3.0, 0.25], [-0.5, 0.25, 2.0]])


def _declare(name: str, doc: str, rule: rules.Rule, **options: Any) -> None:
    family.declare(name, doc, gradient_rule=rules.in_more_digits(name, rule), **options)


def _transpose(position: str) -> Attribute:
    return Attribute("transpose", "bool", False, "Uses the transpose of a.", position=position)


_SYSTEM: Any = {"inputs": ["a", "b"], "outputs": ["x"]}
_SQUARE = "*batch n n"
_SQUARE_SYSTEM = {"a": _SQUARE, "b": "*batch n k", "x": "*batch n k"}

_declare(
    "solve",
    "The x with a @ x = b. A matrix that is singular in float64 is refused.",
    rule=rules.solve,
    attributes=[_transpose("b0")],
    shapes=_SQUARE_SYSTEM,
    samples=[Sample(_SQUARES, (2, 3, 4)), Sample(_TALL[:3], (3, 1), transpose=True)],
    **_SYSTEM,
)

_declare(
    "triangular_solve",
    "`solve` for a triangular a. The other triangle is ignored. A 0 on the diagonal is refused.",
    rule=rules.triangular_solve,
    attributes=[Attribute("lower", "bool", True, position="b0"), _transpose("b1")],
    shapes=_SQUARE_SYSTEM,
    samples=[Sample(_SQUARES, (2, 3, 4)), Sample(_TALL[:3], (3, 1), lower=False, transpose=True)],
    **_SYSTEM,
)

_declare(
    "least_squares",
    "The x that minimises |a @ x - b|² + ridge * |x|². Among several, it is the shortest.",
    rule=rules.least_squares,
    gradient=True,  # a kernel factorizes once, and the rule up to five times
    attributes=[Attribute("ridge", "float", 0.0, range="[0, inf)")],
    shapes={"a": "*batch m n", "b": "*batch m k", "x": "*batch n k"},
    samples=[Sample(_TALL, (4, 2)), Sample(_TALL.T, (3, 2)), Sample(_TALL.T, (3, 1), ridge=0.5)],
    **_SYSTEM,
)


def _sylvester_gradient(a: Tensor, b: Tensor, g: Tensor, *, y: Tensor) -> tuple[Tensor, Tensor]:
    db = _sylvester(a.mT, g)
    return -(db @ y.mT + y.mT @ db), db


_sylvester = family.declare(
    "_sylvester",
    "The y with a @ y + y @ a = b.",
    inputs=["a", "b"],
    gradient_rule=_sylvester_gradient,
    cpu_only=True,
)


def _of_square(name: str, doc: str, sample: Any, shapes: Any = None, **options: Any) -> None:
    options["shapes"] = {"a": _SQUARE, **(shapes or {"y": _SQUARE})}
    _declare(name, doc, inputs=["a"], samples=[Sample(sample)], **options)


_of_square(
    "matrix_inverse",
    "The inverse. A matrix that is singular in float64 is refused.",
    _SQUARES,
    rule=rules.matrix_inverse,
)
_of_square(
    "cholesky",
    "The lower triangle y with y @ y.T = a. a must be positive definite, and nearly symmetric.",
    _DEFINITE,
    rule=rules.cholesky,
)
_of_square(
    "sqrtm",
    "The principal square root. A matrix that has no real one is refused.",
    _DEFINITE + np.triu(_TALL[:3]) / 4,
    rule=lambda a, g: _sylvester(ops.sqrtm(a).mT, g),  # which would magnify a saved y's rounding
    cpu_only=True,
)
_of_square(
    "log_matrix_determinant",
    "The logarithm of the determinant's magnitude.",
    _SQUARES,
    rule=rules.log_matrix_determinant,
    shapes={"y": "*batch"},
)
_of_square(
    "lu_factors",
    "L below the diagonal and U from it, in one matrix, and the rows with a[rows] = L @ U. "
    "L has ones on its diagonal. A pivot of 0 is refused.",
    _SQUARES,
    rule=rules.lu_factors,
    outputs=["lu", Output("rows", "int64")],
    shapes={"lu": _SQUARE, "rows": "*batch n"},
)


@family.define(shapes={"a": _SQUARE, "y": "*batch"}, samples=[Sample(_DEFINITE)])
@rounded_once
def logdet(a: Tensor) -> Tensor:
    """The logarithm of the determinant of a symmetric, positive definite matrix."""
    return 2 * ops.reduce_sum(ops.log(ops.matrix_diag_part(ops.cholesky(a))), axes=-1)


_FULL = "Adds the columns that make each orthogonal factor square. They have no gradient."
_ANY_MATRIX: Any = {
    "inputs": ["a"],
    "samples": [Sample(_TALL), Sample(_TALL.T), Sample(_SQUARES)],
}

_declare(
    "qr",
    "q with orthonormal columns and upper triangular r, with q @ r = a.",
    rule=rules.qr,
    outputs=["q", "r"],
    attributes=[Attribute("full", "bool", False, _FULL, position="b0")],
    differentiable=["q", "r"],
    shapes=lambda full: {
        "a": "*batch m n",
        "q": "*batch m m" if full else "*batch m min(m,n)",
        "r": "*batch m n" if full else "*batch min(m,n) n",
    },
    **_ANY_MATRIX,
)

_declare(
    "singular_values",
    "The singular values, largest first.",
    rule=rules.singular_values,
    outputs=["s"],
    shapes={"a": "*batch m n", "s": "*batch min(m,n)"},
    **_ANY_MATRIX,
)

_declare(
    "svd_factors",
    "The singular values s, and u and v with orthonormal columns, with u * s @ v.T = a.\n\n"
    "Where singular values are equal, the gradient is that of a function of the matrix, such as "
    "u @ v.T or u * f(s) @ v.T. One that depends on the choice of vectors is refused there.",
    rule=rules.svd_factors,
    gradient=True,
    outputs=["s", "u", "v"],
    attributes=[Attribute("full", "bool", False, _FULL)],
    differentiable=["s", "u", "v"],
    shapes=lambda full: {
        "a": "*batch m n",
        "s": "*batch min(m,n)",
        "u": "*batch m m" if full else "*batch m min(m,n)",
        "v": "*batch n n" if full else "*batch n min(m,n)",
    },
    **_ANY_MATRIX,
)
