"""Any formula, printed as straight-line NumPy or CuPy."""

import importlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, FLOAT64, INTEGERS, Array, DType, promote
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import QUIET, fill
from opsreg.core.kernel import PORTABLE, Call, Device, Kernel, Runner
from opsreg.formula.expr import Expr, evaluate, rewrite, walk
from opsreg.formula.functions import exp, where

from ..common.elementwise import Elementwise, Operand
from .support import sum_to_shape

_SPECIAL = {"erf": "erf", "normal_cdf": "ndtr"}
_ROUNDED_ONCE = ("add", "subtract", "multiply", "divide", "sqrt")
_TRANSCENDENTAL = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", *_SPECIAL)


def bind(call: Call, device: Device) -> Runner:
    dtype = promote(*(spec.dtype for spec in call.inputs))
    if dtype in INTEGERS and (obstacle := _not_integral(call, dtype)):
        mismatch = Mismatch("inputs", f"floats, since the formula uses {obstacle}", dtype)
        raise mismatch.within(call.op.name, "dtype")
    return formula_runner(Elementwise.of(call), device.xp)


def _not_integral(call: Call, dtype: DType) -> str | None:
    """A step or a number of the formula that arithmetic in this integer dtype would get wrong."""
    assert call.op.formula is not None
    steps = walk(call.op.formula.trace(call.attributes))
    for step in steps:
        if step.kind in ("divide", "sqrt", *_TRANSCENDENTAL):
            return step.kind
    # A constant may wrap around like any other integer, so that -1 serves unsigned dtypes too.
    constants = [step.value for step in steps if step.kind == "constant"]
    scalars = [call.attributes[name] for name in call.op.formula.scalars]
    unfit = [number for number in (*constants, *scalars) if number is None or number % 1]
    unfit = unfit or [n for n in scalars if not np.iinfo(dtype).min <= n <= np.iinfo(dtype).max]
    return repr(unfit[0]) if unfit else None


KERNEL = Kernel(PORTABLE, ("cpu", "cuda"), bind)


def formula_runner(task: Elementwise, xp: Any, dtype: DType | None = None) -> Runner:
    """Evaluates in `dtype`, or else in one wide enough for the result to be rounded about once."""
    dtype = dtype or (FLOAT64 if task.dtype == FLOAT32 and _needs_float64(task) else task.dtype)
    make, constants = _printed(task.expressions, len(task.inputs), len(task.scalars), xp)
    # NumPy is quickest with 0-d arrays. CuPy would have to upload them, but takes scalars.
    with np.errstate(all="ignore"):
        numbers = [np.array(value, task.dtype).astype(dtype) for value in task.scalars]
        numbers += [np.array(value).astype(dtype) for value in constants]
    compute: Callable[..., tuple[Array, ...]] = make(*(n if xp is np else n[()] for n in numbers))
    if not _is_direct(task, dtype):
        compute = _adapted(compute, task, xp, dtype)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        results = QUIET.copy().run(compute, *inputs)
        return results if outs is None else fill(xp, outs, results)

    return run


def _needs_float64(task: Elementwise) -> bool:
    """Whether errors could add up: some result passes through two roundings, or through a sum."""

    def roundings(expr: Expr, before: list[int]) -> int:
        own = 2 if expr.kind in _TRANSCENDENTAL else int(expr.kind in _ROUNDED_ONCE)
        return own + max(before, default=0)

    return max(evaluate(task.expressions, roundings)) > 1 or any(map(task.is_summed, task.outputs))


def _is_direct(task: Elementwise, dtype: DType) -> bool:
    """Whether the printed function, given the inputs as they come, returns the finished outputs."""
    whole = Operand(dtype, task.shape, task.shape)
    reads_data = (any(step.kind == "input" for step in walk([e])) for e in task.expressions)
    return (
        task.shape != ()
        and all(operand == whole for operand in (*task.inputs, *task.outputs))
        and all(expr.args for expr in task.expressions)
        and len(set(task.expressions)) == len(task.expressions)
        and all(reads_data)
    )


def _adapted(
    compute: Callable[..., tuple[Array, ...]], task: Elementwise, xp: Any, dtype: DType
) -> Callable[..., tuple[Array, ...]]:
    def finished(result: Array, output: Operand, is_new: bool) -> Array:
        if not isinstance(result, xp.ndarray):
            result = xp.full((), result, dtype)
        if result.shape != task.shape:
            result, is_new = xp.broadcast_to(result, task.shape), False
        if task.is_summed(output):
            result = sum_to_shape(result, output.aligned).reshape(output.shape)
        return result.astype(output.dtype, copy=not is_new)

    # A leaf is an input or a constant, and a repeated expression is another output.
    are_new = [
        bool(expr.args) and not any(expr is other for other in task.expressions[:position])
        for position, expr in enumerate(task.expressions)
    ]

    def adapted(*inputs: Array) -> tuple[Array, ...]:
        results = compute(*[array.astype(dtype, copy=False) for array in task.align(inputs)])
        return tuple(map(finished, results, task.outputs, are_new))

    return adapted


def _spell_out_sigmoid(expr: Expr) -> Expr | None:
    """NumPy has none, and importing SciPy's would cost more than a thousand small calls."""
    if expr.kind != "sigmoid":
        return None
    (x,) = expr.args
    e = exp(-abs(x))
    return where(x < 0, e, 1) / (1 + e)


@lru_cache(maxsize=1024)
def _printed(
    expressions: tuple[Expr, ...], inputs: int, scalars: int, xp: Any
) -> tuple[Callable[..., Any], list[float]]:
    """`make(*scalars, *constants)`, which gives the function of the inputs, and the constants."""
    constants: list[float] = []
    lines: list[str] = []
    functions: dict[str, Any] = {}

    def print_step(expr: Expr, args: list[str]) -> str:
        if expr.kind == "constant":
            constants.append(expr.value)
            return f"constant{len(constants) - 1}"
        if not args:
            return f"{expr.kind}{expr.value}"
        functions[expr.kind] = _function(expr.kind, xp)
        lines.append(f"v{len(lines)} = {expr.kind}({', '.join(args)})")
        return f"v{len(lines) - 1}"

    results = evaluate(rewrite(expressions, _spell_out_sigmoid), print_step)
    numbers = [f"attribute{i}" for i in range(scalars)]
    numbers += [f"constant{i}" for i in range(len(constants))]
    source = [
        f"def make({', '.join(numbers)}):",
        f"    def formula({', '.join(f'input{i}' for i in range(inputs))}):",
        *(f"        {line}" for line in lines),
        f"        return ({', '.join(results)},)",
        "    return formula",
    ]
    exec("\n".join(source), functions)
    return functions["make"], constants


def _function(kind: str, xp: Any) -> Any:
    if kind in _SPECIAL:
        special = importlib.import_module("scipy.special" if xp is np else "cupyx.scipy.special")
        return getattr(special, _SPECIAL[kind])
    return getattr(xp, kind)
