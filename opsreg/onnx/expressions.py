"""A formula, printed from its expressions as standard operators.

opsreg's kernels gather sums of float32 in float64. Here they stay in float32, as in the runtimes'
own operators, since many runtimes and devices have little or no float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opsreg import formula as f
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, NUMBERS, UNSIGNED, DType
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.kernel import Call
from opsreg.core.registry import BUILTINS, is_internal, lookup
from opsreg.core.rules import broadcast_shapes
from opsreg.core.spec import Shape, TensorSpec
from opsreg.formula.dtypes import typed
from opsreg.formula.expr import (
    CASTS,
    REDUCTIONS,
    Expr,
    attribute_at,
    evaluate,
    input_at,
    rewrite,
    walk,
)
from opsreg.formula.specialising import is_covered, spelt_out
from opsreg.formula.tracing import formula_of
from opsreg.graph.draft import Value
from opsreg.onnx.converters import PAIR_OF_OP
from opsreg.onnx.forms import OpNode, known_dtype, require

_OPERATORS = {
    "power": "Pow",
    "remainder": "Mod",
    "negative": "Neg",
    "absolute": "Abs",
    "equal": "Equal",
    "where": "Where",
    "erf": "Erf",
    **{f"logical_{name}": name.title() for name in ("and", "or", "not")},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan")},
}
"""Any other step is the operator that is paired with the op of its name."""


def _expm1(x: Expr) -> Expr:
    """Near 0, dividing by log(u) cancels the error of rounding u."""
    u = f.exp(x)
    return f.where(u == 1, x, f.where(abs(x) < 1, (u - 1) * (x / f.log(u)), u - 1))


def _log1p(x: Expr) -> Expr:
    u = 1 + x
    return f.where(u == 1, x, f.where(x < 1, f.log(u) * (x / (u - 1)), f.log(u)))


_SPELT_OUT: dict[str, Callable[..., Expr]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "normal_cdf": lambda x: 0.5 * (1 + f.erf(x * math.sqrt(0.5))),
    "trunc": lambda x: f.where(x < 0, f.ceil(x), f.floor(x)),
    "copysign": lambda x, y: f.where(y < 0, -abs(x), abs(x)),
}


def _in_plainer_steps(expr: Expr) -> Expr | None:
    return _SPELT_OUT[expr.kind](*expr.args) if expr.kind in _SPELT_OUT else None


def printed_formula(node: OpNode) -> list[Value]:
    op, formula = node.op, formula_of(node.op)
    attributes = dict(node.attributes)
    if op.name.startswith(("_standardized", "_variance")):
        attributes["double"] = True  # the way that needs no wider dtype to be accurate
    roots, inputs = formula.trace(attributes), aligned(node)
    printed = _Printer(node, inputs, roots).results()
    results = [_spread(node, y, root, inputs) for y, root in zip(printed, roots, strict=True)]
    if op.gradient_of is None:
        return results
    positions = [op.inputs.index(part) for part in differentiable_inputs(op)]
    return [_summed(node, y, inputs, at) for y, at in zip(results, positions, strict=True)]


class _Printer:
    def __init__(self, node: OpNode, inputs: Sequence[Value], roots: tuple[Expr, ...]) -> None:
        self.node, self.inputs, self.roots = node, inputs, roots
        scalars = formula_of(node.op).scalars
        self.scalars = [
            node.constant(0.0 if node[name] is None else node[name], FLOAT64) for name in scalars
        ]
        # Only a loaded model has values of unknown dtype, and its operators never mix dtypes.
        self.is_typed = all(known_dtype(x) is not None for x in inputs)
        self.dtypes = tuple(x.dtype if self.is_typed else FLOAT32 for x in inputs)
        casts = [step.value for step in walk(roots) if step.kind == "cast"]
        require(self.is_typed or not casts, "the dtypes of its inputs are not known")
        require(all(dtype in NUMBERS for dtype in self.dtypes), "it does not work on numbers")
        floats = [dtype for dtype in (*self.dtypes, *casts) if dtype in FLOATS]
        self.is_narrow = bool(floats) and FLOAT64 not in floats

    def results(self) -> tuple[Value, ...]:
        op, specs = self.node.op, self.node.outputs
        outputs = tuple(getattr(spec, "dtype", self.dtypes[0]) for spec in specs)
        if all(isinstance(spec, TensorSpec) for spec in specs):
            call = Call(op, tuple(x.spec for x in self.node.inputs), self.node.attributes, specs)  # type: ignore[arg-type]
            require(is_covered(call), "its formula does not cover these dtypes")
        roots = typed(rewrite(spelt_out(op, self.roots, self.dtypes, outputs), self._plain))
        return evaluate(typed(rewrite(roots, _in_plainer_steps)), self._step)

    def _plain(self, expr: Expr) -> Expr | None:
        """Shapes are seen to afterwards, and a count becomes one more scalar."""
        if expr.kind == "input":
            return input_at(expr.value, self.dtypes[expr.value])
        if expr.kind == "count":
            x = self.inputs[min(step.value for step in walk([expr]) if step.kind == "input")]
            axes = self.node.constant([axis for axis in expr.value if -axis <= x.rank])
            sizes = self.node.emit("gather", self.node.shape(x), axes)
            self.scalars.append(self.node.emit("reduce_prod", sizes))
            return attribute_at(len(self.scalars) - 1)
        return expr.args[0] if expr.kind in ("broadcast", "sum_like", "precise") else None

    def _step(self, expr: Expr, args: list[Value]) -> Any:
        node = self.node
        match expr.kind:
            case "input":
                return self.inputs[expr.value]
            case "attribute":
                return self._converted(self.scalars[expr.value], FLOAT64)
            case "constant":
                is_whole = expr.dtype not in FLOATS and abs(expr.value) < 2**63
                number = node.constant(int(expr.value) if is_whole else expr.value)
                return self._converted(number, expr.dtype)
            case kind if kind in CASTS:
                return self._converted(args[0], expr.dtype) if self.is_typed else args[0]
            case kind if kind in REDUCTIONS:
                axes = tuple(axis for axis in expr.value if -axis <= args[0].rank)
                op = f"reduce_{kind.removeprefix('f')}"
                return node.emit(op, args[0], axes=axes, keepdims=True) if axes else args[0]
            case "not_equal":
                return node.onnx("Not", node.onnx("Equal", *args))
            case "fmod":
                return node.onnx("Mod", *args, fmod=1)
            case "floor_divide":
                return node.onnx("Div", node.onnx("Sub", args[0], node.onnx("Mod", *args)), args[1])
            case "negative" if expr.dtype in UNSIGNED:
                return node.onnx("Sub", node.constant(0, expr.dtype), *args)
        require(expr.kind in _OPERATORS or expr.kind in PAIR_OF_OP, f"ONNX has no {expr.kind}")
        return node.onnx(_OPERATORS.get(expr.kind) or PAIR_OF_OP[expr.kind].op_type, *args)

    def _converted(self, x: Value, dtype: DType) -> Any:
        if not self.is_typed:
            return self.node.onnx("CastLike", x, self.inputs[0])
        return self.node.cast(x, FLOAT32 if self.is_narrow and dtype == FLOAT64 else dtype)


def aligned(node: OpNode) -> list[Value]:
    """The inputs, in the shapes in which they broadcast."""
    if node.op.align is None:
        return list(node.inputs)
    specs = [TensorSpec(x.shape, x.dtype) for x in node.inputs]
    shapes = node.op.align({**node.op.by_input_name(specs), **node.attributes})
    return [
        _viewed(node, x, tuple(shapes[part.name])) if part.name in shapes else x
        for part, x in zip(node.op.inputs, node.inputs, strict=True)
    ]


def _viewed(node: OpNode, x: Value, shape: Shape) -> Any:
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
    """`y`, broadcast with the inputs that do not reach it element by element."""

    def reaching(expr: Expr, args: list[set[int]]) -> set[int]:
        if expr.kind in REDUCTIONS or expr.kind == "count":
            return set()
        counted = args[:1] if expr.kind == "cast_like" else args
        return {expr.value} if expr.kind == "input" else set().union(*counted)

    op, read = node.op, evaluate([root], reaching)[0]
    if op.gradient_of is None:
        missing = set() if root.reduces else set(range(len(inputs))) - read
    elif _reduces(node):
        missing = {0} - read  # it reduces, so its first input has the whole shape
    else:
        upstream = range(len(inputs) - op.upstream, len(inputs))
        missing = {upstream[0]} if read.isdisjoint(upstream) else set()
    for position in sorted(missing):
        if getattr(inputs[position].spec, "shape", None) != ():
            y = node.onnx("Expand", y, node.shape(inputs[position]))
    return y


def _reduces(node: OpNode) -> bool:
    """Whether the op that this gradient op belongs to does."""
    assert node.op.gradient_of is not None
    home = node.op.home or BUILTINS
    forward = formula_of(lookup(home, node.op.gradient_of)) if is_internal(node.op.name) else None
    return forward is not None and any(root.reduces for root in forward.trace(node.attributes))


def _summed(node: OpNode, whole: Value, inputs: Sequence[Value], position: int) -> Any:
    """The gradient of one input. No sum is needed along an axis that no other input spans."""
    forward = inputs[: len(inputs) - node.op.upstream]
    if any(getattr(x.spec, "shape", None) != () for i, x in enumerate(forward) if i != position):
        shapes = [
            tuple(f"\0{i} {axis}" if dim is None else dim for axis, dim in enumerate(x.shape))
            for i, x in enumerate(forward)
        ]
        full = shapes[0] if node.op.align else broadcast_shapes(*shapes)
        if extra := len(full) - len(shapes[position]):
            whole = node.emit("reduce_sum", whole, axes=tuple(range(extra)))
        pairs = list(zip(shapes[position], full[extra:], strict=True))
        if any(not isinstance(own, int) and own != dim for own, dim in pairs):
            is_one = node.onnx("Equal", node.shape(inputs[position]), 1)
            found = node.onnx("Reshape", node.onnx("NonZero", is_one), [-1])
            whole = node.onnx("ReduceSum", whole, found, noop_with_empty_axes=1)
        elif axes := [axis for axis, (own, dim) in enumerate(pairs) if own == 1 and dim != 1]:
            whole = node.emit("reduce_sum", whole, axes=axes, keepdims=True)
    given = node.inputs[position]
    return whole if inputs[position] is given else node.reshape(whole, node.shape(given))
