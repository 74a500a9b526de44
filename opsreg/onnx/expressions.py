"""A formula, printed from its expressions as standard operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opsreg.core.dtypes import compute_dtype, promote
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.spec import Shape, TensorSpec
from opsreg.formula import functions as f
from opsreg.formula.expr import Expr, evaluate, rewrite, walk
from opsreg.graph.draft import Value
from opsreg.onnx.forms import NoFormError, OpNode, known_dtype, require

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
    "where": "Where",
    **{kind: kind.title() for kind in ("sqrt", "exp", "log", "tanh", "sigmoid", "erf")},
}


def _expm1(x: Expr) -> Expr:
    """Near 0, dividing by log(u) cancels the error of rounding u."""
    u = f.exp(x)
    return f.where(u == 1, x, f.where(abs(x) < 1, (u - 1) * (x / f.log(u)), u - 1))


def _log1p(x: Expr) -> Expr:
    u = 1 + x
    return f.where(u == 1, x, f.where(x < 1, f.log(u) * (x / (u - 1)), f.log(u)))


_SPELT_OUT: dict[str, Callable[..., Expr]] = {
    "not_equal": lambda x, y: ~(x == y),
    "expm1": _expm1,
    "log1p": _log1p,
    "normal_cdf": lambda x: 0.5 * (1 + f.erf(x * math.sqrt(0.5))),
}


def printed_formula(node: OpNode) -> list[Value]:
    op = node.op
    assert op.formula is not None
    roots = rewrite(
        op.formula.trace(node.attributes),
        lambda step: _SPELT_OUT[step.kind](*step.args) if step.kind in _SPELT_OUT else None,
    )
    inputs = aligned(node)
    scalars = [node[name] for name in op.formula.scalars]
    results = _printed(node, roots, _in_working_dtype(node, inputs), scalars)
    results = [_spread(node, y, root, inputs) for y, root in zip(results, roots, strict=True)]
    if op.gradient_of is None:
        return results
    positions = [op.inputs.index(part) for part in differentiable_inputs(op)]
    gradients = [node.summed_to(y, inputs[i]) for y, i in zip(results, positions, strict=True)]
    return [
        y if inputs[i] is node.inputs[i] else node.reshape_like(y, node.inputs[i])
        for y, i in zip(gradients, positions, strict=True)
    ]


def _in_working_dtype(node: OpNode, inputs: Sequence[Value]) -> list[Value]:
    """Only a loaded model has values of unknown dtype, and its operators never mix dtypes."""
    if any(known_dtype(x) is None for x in inputs):
        return list(inputs)
    dtype = compute_dtype(promote(*(x.dtype for x in inputs)))
    return [node.cast(x, dtype) for x in inputs]


def _printed(
    node: OpNode, roots: Sequence[Expr], inputs: Sequence[Value], scalars: Sequence[float]
) -> tuple[Value, ...]:
    def step(expr: Expr, args: list[Value]) -> Any:
        if expr.kind == "input":
            return inputs[expr.value]
        if expr.kind in ("constant", "attribute"):
            value = expr.value if expr.kind == "constant" else scalars[expr.value]
            return node.number_like(value, inputs[0])
        if expr.kind not in _OPERATORS:
            raise NoFormError(f"ONNX has no {expr.kind}")
        return node.onnx(_OPERATORS[expr.kind], *args)

    return evaluate(roots, step)


def aligned(node: OpNode) -> list[Value]:
    """The inputs, in the shapes in which they broadcast."""
    if node.op.align is None:
        return list(node.inputs)
    specs = [TensorSpec(x.shape, x.dtype) for x in node.inputs]
    shapes = node.op.align({**node.op.by_input_name(specs), **node.attributes})
    return [
        viewed(node, x, tuple(shapes[part.name])) if part.name in shapes else x
        for part, x in zip(node.op.inputs, node.inputs, strict=True)
    ]


def viewed(node: OpNode, x: Value, shape: Shape) -> Any:
    """`x` in a shape that may have names. Each open size is the one left, or one of an input."""
    if shape == x.shape and None not in shape:
        return x
    sizes = {dim: (y, axis) for y in node.inputs for axis, dim in enumerate(y.shape) if dim}
    if sum(not isinstance(dim, int) for dim in shape) <= 1:
        y = node.reshape(x, [dim if isinstance(dim, int) else -1 for dim in shape])
    else:
        require(all(isinstance(dim, int) or dim in sizes for dim in shape), "sizes are unknown")
        pieces = [
            [dim] if isinstance(dim, int) else node.shape(*sizes[dim], sizes[dim][1] + 1)
            for dim in shape
        ]
        y = node.reshape(x, *pieces)
    node.draft.specs[y.name] = TensorSpec(shape, x.dtype)
    return y


def _spread(node: OpNode, y: Value, root: Expr, inputs: Sequence[Value]) -> Any:
    """`y`, broadcast with the inputs that its expression does not read."""
    read = {step.value for step in walk([root]) if step.kind == "input"}
    # An upstream gradient has the whole shape.
    deciding = range(len(inputs) - 1 if node.op.gradient_of else 0, len(inputs))
    for position in deciding:
        if position not in read:
            y = node.onnx("Expand", y, node.shape(inputs[position]))
    if node.op.gradient_of:
        node.draft.specs[y.name] = TensorSpec(inputs[-1].shape, y.dtype)
    return y
