"""Any formula, printed as straight-line NumPy or CuPy."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from opsreg.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, Array, DType, promote
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import QUIET, fill
from opsreg.core.kernel import PORTABLE, Call, Device, Kernel, Runner
from opsreg.formula import cast, exp, where
from opsreg.formula.dtypes import number_in, typed, without_range_test
from opsreg.formula.expr import (
    CASTS,
    REDUCTIONS,
    TRANSCENDENTAL,
    Expr,
    apply,
    evaluate,
    rewrite,
    walk,
)
from opsreg.formula.reducing import neutral
from opsreg.formula.specialising import integer_obstacle

from ..common.elementwise import Elementwise, Operand, within
from ..common.stages import UFUNCS
from .conversion import converted
from .pieces import Box, boxes, part_in

_SPECIAL = {"erf": "erf", "normal_cdf": "ndtr"}
_SCRATCH = 64
"""The temporary bytes for each element, in a long formula."""
_IN_RANGE = QUIET.copy()
_IN_RANGE.run(np.seterr, over="raise", under="raise")


def bind(call: Call, device: Device) -> Runner:
    if obstacle := integer_obstacle(call):
        dtype = promote(*(spec.dtype for spec in call.inputs))
        mismatch = Mismatch("inputs", f"floats, since the formula uses {obstacle}", dtype)
        raise mismatch.within(call.op.name, "dtype")
    task = Elementwise.of(call, in_float64=True)
    if not any(output.size for output in task.outputs):
        return partial(_empty_outputs, task, device.xp)
    return _runner(task, device.xp)


KERNEL = Kernel(PORTABLE, ("cpu", "cuda"), bind)


def _empty_outputs(
    task: Elementwise, xp: Any, inputs: Sequence[Array], outs: Sequence[Array] | None
) -> tuple[Array, ...]:
    """An input that is not empty, such as the upstream gradient of a reduction, needs no work."""
    return tuple(outs or (xp.empty(output.shape, output.dtype) for output in task.outputs))


def _runner(task: Elementwise, xp: Any) -> Runner:
    """NumPy reports a value that leaves float32's range, so the first try tests for none."""
    untested = _untested(task.expressions) if xp is np else None
    compute = _computation(untested or task.expressions, task, xp)
    errors = _IN_RANGE if untested else QUIET
    tested: Any = untested and cache(partial(_computation, task.expressions, task, xp))

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        try:
            results = errors.copy().run(compute, *inputs)
        except FloatingPointError:
            results = QUIET.copy().run(tested(), *inputs)
        return results if outs is None else fill(xp, outs, results)

    return run


@lru_cache(maxsize=1024)
def _untested(expressions: tuple[Expr, ...]) -> tuple[Expr, ...] | None:
    roots = rewrite(expressions, without_range_test)
    is_changed = any(a is not b for a, b in zip(roots, expressions, strict=True))
    return roots if is_changed and _are_new(roots) == _are_new(expressions) else None


def _computation(expressions: tuple[Expr, ...], task: Elementwise, xp: Any) -> Any:
    printed = _printed(expressions, len(task.inputs))
    compute = printed.make(*QUIET.copy().run(_parameters, printed, task, xp))
    # A GPU is better served by few launches, and one step has no temporaries.
    if xp is np and len(printed.parameters) > 1 and not any(each.reduces for each in expressions):
        cover = list(boxes(task.shape, _SCRATCH))
        if len(cover) > 1:
            return partial(_box_by_box, compute, task, cover)
    return compute if _is_direct(task) else _adapted(compute, task, xp)


def _box_by_box(
    compute: Callable[..., tuple[Array, ...]], task: Elementwise, cover: list[Box], *inputs: Array
) -> tuple[Array, ...]:
    aligned, ys = task.align(inputs), [np.empty(y.shape, y.dtype) for y in task.outputs]
    for box in cover:
        results = compute(*(part_in(x, box) for x in aligned))
        for y, output, result in zip(ys, task.outputs, results, strict=True):
            part_in(y.reshape(output.aligned), box)[...] = result
    return tuple(ys)


def _is_direct(task: Elementwise) -> bool:
    """Whether the printed function, given the inputs as they come, returns the finished outputs."""
    return (
        task.size > 0
        and not any(map(_needs_reshaping, task.inputs))
        and all(
            output.shape == task.shape != () and expr.extent == output.extent
            for expr, output in zip(task.expressions, task.outputs, strict=True)
        )
        and all(len(each.shape) == len(task.shape) or each.size == 1 for each in task.inputs)
        and all(_are_new(task.expressions))
        and all(output.extent for output in task.outputs)
    )


def _needs_reshaping(operand: Operand) -> bool:
    return operand.aligned[len(operand.aligned) - len(operand.shape) :] != operand.shape


def _are_new(expressions: Sequence[Expr]) -> list[bool]:
    """A leaf is an input, a number is shared between calls, and a repeat is another output."""
    return [
        bool(expr.args)
        and "input" in expr.kinds
        and not any(expr is other for other in expressions[:position])
        for position, expr in enumerate(expressions)
    ]


def _adapted(
    compute: Callable[..., tuple[Array, ...]], task: Elementwise, xp: Any
) -> Callable[..., tuple[Array, ...]]:
    def finished(result: Array, output: Operand, is_new: bool) -> Array:
        if not isinstance(result, xp.ndarray):
            result, is_new = xp.full((), result, output.dtype), True
        if result.size != output.size:
            result, is_new = xp.broadcast_to(result, output.aligned), False
        return (result if is_new else result.copy()).reshape(output.shape)

    are_new = _are_new(task.expressions)

    def adapted(*inputs: Array) -> tuple[Array, ...]:
        return tuple(map(finished, compute(*task.align(inputs)), task.outputs, are_new))

    return adapted


class _Printed(NamedTuple):
    make: Callable[..., Callable[..., tuple[Array, ...]]]
    """Takes a value for each of `parameters`, and gives the function of the inputs."""
    parameters: list[Expr]
    """A step that reads no input stands for its number, and any other for its function."""


def _sigmoid_from_exp(expr: Expr) -> Expr | None:
    """NumPy has none, and importing SciPy's would cost more than a thousand small calls."""
    if expr.kind != "sigmoid":
        return None
    (x,) = expr.args
    e = exp(-abs(x))
    return where(x < 0, e, 1) / (1 + e)


def _rounded_once(expr: Expr) -> Expr | None:
    """NumPy's functions of float32 are off by several units in the last place."""
    if expr.kind not in TRANSCENDENTAL or expr.dtype != FLOAT32:
        return None
    return cast(apply(expr.kind, *(cast(arg, FLOAT64) for arg in expr.args)), FLOAT32)


def _summed_as_stored(expr: Expr) -> Expr | None:
    """A sum widens its terms as it goes, so it needs no wide copy of them."""
    if expr.kind != "sum" or expr.dtype != FLOAT64:
        return None
    (terms,) = expr.args
    while terms.kind in CASTS and terms.args[0].dtype.kind == terms.dtype.kind == "f":
        if terms.args[0].dtype.itemsize > terms.dtype.itemsize:
            break
        (terms,) = terms.args
    return None if terms is expr.args[0] else expr.with_args([terms])


def _is_number(expr: Expr) -> bool:
    return "input" not in expr.kinds and not expr.reduces


@lru_cache(maxsize=1024)
def _printed(expressions: tuple[Expr, ...], inputs: int) -> _Printed:
    roots = typed(rewrite(rewrite(expressions, _rounded_once), _sigmoid_from_exp))
    roots = rewrite(roots, _summed_as_stored)
    steps = walk(roots, _is_number)
    parameters = [step for step in steps if step.kind != "input"]
    names = {step: f"p{position}" for position, step in enumerate(parameters)}
    names |= {step: f"input{step.value}" for step in steps if step.kind == "input"}
    computed = [step for step in parameters if not _is_number(step)]
    last_reader = {arg: step for step in computed for arg in step.args} | dict.fromkeys(roots)
    lines, free = list[str](), list[str]()
    for step in computed:
        call = f"{names[step]}({', '.join(names[arg] for arg in step.args)})"
        # Taking a dead value's name frees it, so a long formula needs no more memory than a short.
        free += {names[a] for a in step.args if last_reader[a] is step and names[a][0] == "v"}
        names[step] = free.pop() if free else f"v{len(lines)}"
        lines.append(f"{names[step]} = {call}")
    source = [
        f"def make({', '.join(f'p{i}' for i in range(len(parameters)))}):",
        f"    def formula({', '.join(f'input{i}' for i in range(inputs))}):",
        *(f"        {line}" for line in lines),
        f"        return ({', '.join(names[root] for root in roots)},)",
        "    return formula",
    ]
    scope: dict[str, Any] = {}
    exec("\n".join(source), scope)
    return _Printed(scope["make"], parameters)


def _parameters(printed: _Printed, task: Elementwise, xp: Any) -> list[Any]:
    def number(expr: Expr, args: list[Array]) -> Array:
        if args:
            return np.asarray(_function(expr, task, np)(*args))
        return number_in(
            task.scalars[expr.value] if expr.kind == "attribute" else expr.value, expr.dtype
        )

    def parameter(step: Expr) -> Any:
        if not _is_number(step):
            return _function(step, task, xp)
        # NumPy is quickest with 0-d arrays. CuPy would have to upload them, but takes scalars.
        value = evaluate([step], number)[0]
        return value if xp is np else value[()]

    return list(map(parameter, printed.parameters))


def _function(step: Expr, task: Elementwise, xp: Any) -> Any:
    return _reduction(step, task, xp) if step.kind in REDUCTIONS else elementwise_function(step, xp)


def elementwise_function(step: Expr, xp: Any) -> Any:
    if step.kind in CASTS:
        return _cast(step.args[0].dtype, step.dtype, xp)
    if step.kind in _SPECIAL:
        special = importlib.import_module("scipy.special" if xp is np else "cupyx.scipy.special")
        return getattr(special, _SPECIAL[step.kind])
    return partial(_power, xp) if step.kind == "power" else getattr(xp, step.kind)


def _cast(source: DType, dtype: DType, xp: Any) -> Callable[[Array], Array]:
    is_plain = source in (BOOL, FLOAT32, FLOAT64) and dtype in (FLOAT32, FLOAT64)
    if is_plain or (source not in FLOATS and dtype not in FLOATS):
        return lambda x: x.astype(dtype)
    return lambda x: converted(xp, xp.asarray(x), dtype)


def _reduction(step: Expr, task: Elementwise, xp: Any) -> Callable[[Array], Array]:
    swept = step.extent.union(step.value)
    shape, start = within(task.shape, swept), neutral(step.kind, step.dtype)
    if 0 in shape:
        # Every line has the same result, so one stands for them all and is broadcast.
        one = [min(size, 1) for size in within(task.shape, step.extent)]
        return lambda x: xp.full(one, start, step.dtype)
    if xp is np:
        function = getattr(np, UFUNCS[step.kind]).reduce
    else:
        function = getattr(xp, "max" if UFUNCS[step.kind] == "maximum" else step.kind)
    reduce = partial(function, axis=step.value, keepdims=True)
    if step.kind == "sum":  # its terms may be narrower
        reduce = partial(reduce, dtype=step.dtype)
    if step.args[0].extent == swept and task.size:
        return reduce
    return lambda x: reduce(xp.broadcast_to(xp.asarray(x), shape))


def _power(xp: Any, x: Array, y: Array) -> Array:
    power = xp.power(x, y)
    if xp is np and (y == 0.5).any():  # NumPy may take a square root, which differs at -infinity
        return np.where(y == 0.5, np.where(x == -np.inf, np.inf, abs(power)), power)
    return power
