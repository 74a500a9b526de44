"""Formulas for the steps of a kernel between its products. On a GPU each is one launch."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opsreg.core.dtypes import INT64, NUMBERS, Array
from opsreg.core.kernel import CPU, Call, Device, Runner
from opsreg.core.opdef import Input, OpDef, Output, Rule
from opsreg.core.spec import TensorSpec
from opsreg.formula import cast
from opsreg.formula.expr import Expr, as_number
from opsreg.formula.reducing import broadcast, narrowed
from opsreg.formula.tracing import Formula

from . import formula as portable


def fused(function: Callable[..., Any]) -> Callable[..., None]:
    """Makes `function(*operands, **options)` callable on arrays, with `out`: the arrays to fill.

    An operand is an array, None, a number, or a list of those. Arrays broadcast and keep their
    dtypes, and a float takes the one that the first array computes in. The options are plain
    Python, and each set of them is compiled by itself. An output may be an input too.
    """

    def run(*operands: Any, out: Sequence[Array], **options: Any) -> None:
        arrays: list[Array] = []
        numbers: list[float] = []
        form = _form(operands, arrays, numbers)
        specs = tuple([(x.shape, x.dtype) for x in (*arrays, *out)])
        gpu = None if isinstance(out[0], np.ndarray) else out[0].device.id
        op = _op(function, form, len(arrays), len(numbers), tuple(options.items()))
        _runner(op, specs, tuple(numbers), gpu)(arrays, out)

    return run


def _form(operand: Any, arrays: list[Array], numbers: list[float]) -> Any:
    """What kind of thing it is. Its arrays and numbers are added to the lists."""
    if isinstance(operand, list | tuple):
        return tuple([_form(each, arrays, numbers) for each in operand])
    if operand is None:
        return None
    is_number = isinstance(operand, int | float)
    (numbers if is_number else arrays).append(operand)
    return type(operand) if is_number else "array"


def _operand(form: Any, arrays: Iterator[Expr], numbers: Iterator[Expr], first: Expr) -> Any:
    if isinstance(form, tuple):
        return [_operand(each, arrays, numbers, first) for each in form]
    if form is None or form == "array":
        return form and next(arrays)
    return cast(next(numbers), INT64) if form is int else narrowed(next(numbers), first)


@lru_cache(maxsize=1024)
def _op(function: Callable[..., Any], form: Any, arity: int, numbers: int, options: Any) -> OpDef:
    def expressions(*arrays: Expr, **scalars: Expr) -> tuple[Expr, ...]:
        operands = _operand(form, iter(arrays), iter(scalars.values()), arrays[0])
        roots = map(as_number, function(*operands, **dict(options)))
        return tuple(root if root.reduces else broadcast(root, *arrays) for root in roots)

    names = tuple(f"number{at}" for at in range(numbers))
    return OpDef(
        name="_fused",
        family="",
        doc="",
        inputs=tuple(Input(f"x{at}", NUMBERS) for at in range(arity)),
        outputs=(Output("y", NUMBERS),),
        infer=Rule(tuple, ()),
        formula=Formula(expressions, arity, names, is_composed=True),
    )


@lru_cache(maxsize=4096)
def _runner(op: OpDef, specs: Any, numbers: tuple[float, ...], gpu: int | None) -> Runner:
    known, arity = tuple(TensorSpec(*each) for each in specs), len(op.inputs)
    attributes = {f"number{at}": float(number) for at, number in enumerate(numbers)}
    call = Call(op, known[:arity], attributes, known[arity:])
    if gpu is None:
        return portable.bind(call, CPU)
    from ..cuda import formula as compiled

    device = Device("cuda", gpu)
    return compiled.bind(call, device) or portable.bind(call, device)
