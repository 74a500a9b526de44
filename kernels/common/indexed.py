"""What the three backends share to run a program of `opsreg.formula.indexed`."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opsreg.core import buffers, streams
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Call, Device, Runner
from opsreg.core.opdef import Rule
from opsreg.core.spec import sizes_of
from opsreg.formula.expr import Expr, Extent, walk
from opsreg.formula.indexed import Program, Table

Execute: TypeAlias = Callable[[Sequence[Array], Sequence[Any]], None]
"""Runs a program's steps, given an array for each table and a value for each number."""
Backend: TypeAlias = Callable[[Program, Device], Execute | None]


class Loop(NamedTuple):
    fold: Expr
    """Its arguments are the tap, and then one term or some stores."""
    body: "Body"


Body: TypeAlias = tuple[Expr | Loop, ...]


def scheduled(roots: Sequence[Expr], counters: Sequence[Expr]) -> Body:
    """What to compute once these counters have values, each step as far out of loops as it can."""
    return _body(roots, frozenset(counter.value for counter in counters), set(counters))


def _body(roots: Sequence[Expr], bound: Extent, known: set[Expr]) -> Body:
    body: list[Expr | Loop] = []
    for step in walk(roots, known.__contains__):
        if step in known or not step.extent <= bound:
            continue
        known.add(step)
        if step.kind == "fold":
            tap, *terms = step.args
            body.append(Loop(step, _body(terms, bound | {tap.value}, known | {tap})))
        else:
            body.append(step)
    return tuple(body)


def bind_indexed(
    backend: Backend, formula: Callable[..., Any], call: Call, device: Device
) -> Runner | None:
    """The formula asks for its parameters as a shape rule does, or `program`, `op`, `outputs`.

    An input comes as a table, but a host input as its spec.
    """
    slots = call.op.input_slots(len(call.inputs))
    given = [at for at, spec in enumerate(call.inputs) if spec and not slots[at].host]

    def write(program: Program) -> Any:
        inputs = list(call.inputs)
        for at in given:
            inputs[at] = program.empty(sizes_of(inputs[at]), inputs[at].dtype)
        known = {**call.attributes, **call.op.by_input_name(inputs), "outputs": call.outputs}
        return Rule(formula)({**known, "program": program, "op": call.op.name})

    program = Program.traced(write, device)
    program.errors = [partial(_error_of, call.op.name, error) for error in program.errors]
    run = _runner(program, backend, device)
    return run and (lambda inputs, outs: run([inputs[at] for at in given], outs, program.values))


def _error_of(op: str, error: Callable[[int], OpError], value: int) -> OpError:
    return error(value).within(op, "data")


def run_indexed(
    backend: Backend,
    device: Device,
    formula: Callable[..., Any],
    *operands: Any,
    outs: Sequence[Array] | None = None,
    **attributes: Hashable,
) -> tuple[Array, ...]:
    """The results of `formula(program, *operands, **attributes)`, for use within another kernel.

    An array comes as a table, a NumPy scalar as a number that may differ in each call, and None
    as it is.
    """
    kinds: Any = tuple([x if x is None else (type(x), x.shape, x.dtype) for x in operands])
    run, values = _prepared(backend, device, formula, kinds, tuple(attributes.items()))
    scalars = [x for x in operands if isinstance(x, np.generic)]
    arrays = [x for x in operands if x is not None and not isinstance(x, np.generic)]
    results: tuple[Array, ...] = run(
        arrays, outs, [*scalars, *values[len(scalars) :]] if scalars else values
    )
    return results


@lru_cache(maxsize=1024)
def _prepared(
    backend: Backend,
    device: Device,
    formula: Callable[..., Any],
    kinds: tuple[Any, ...],
    attributes: tuple[tuple[str, Hashable], ...],
) -> tuple[Any, list[Any]]:
    def write(program: Program) -> Any:
        scalars = {
            at: program.number(kind[0](1))
            for at, kind in enumerate(kinds)
            if kind and issubclass(kind[0], np.generic)
        }
        operands = [
            scalars[at] if at in scalars else kind and program.empty(*kind[1:])
            for at, kind in enumerate(kinds)
        ]
        return formula(program, *operands, **dict(attributes))

    program = Program.traced(write, device)
    return _runner(program, backend, device), program.values


def _owner(table: Table) -> Table:
    return table if table.base is None else _owner(table.base)


def _runner(
    program: Program, backend: Backend, device: Device
) -> Callable[..., tuple[Array, ...]] | None:
    execute, xp = backend(program, device), device.xp
    if execute is None:
        return None
    empty, upload = (buffers.empty, np.asarray) if xp is np else (xp.empty, streams.resident)
    constants = {x: upload(x.contents) for x in program.tables if x.contents is not None}
    owners = list(map(_owner, program.results))
    # After a bad index, the outputs must be as they were.
    is_direct = not program.errors and [x.dtype for x in owners] == [
        x.dtype for x in program.results
    ]

    def run(
        inputs: Sequence[Array], outs: Sequence[Array] | None, values: Sequence[Any]
    ) -> tuple[Array, ...]:
        arrays, ready = list(inputs), constants
        if outs is not None:
            if not (is_direct and all(_is_apart(xp, out, inputs) for out in outs)):
                return fill(xp, outs, run(inputs, None, values))
            ready = ready | {x: out.reshape(x.shape) for x, out in zip(owners, outs, strict=True)}
        for table in program.tables[len(inputs) :]:
            if table.base is None:
                arrays.append(ready[table] if table in ready else empty(table.shape, table.dtype))
            elif (base := arrays[table.base.number]).dtype == table.dtype:
                arrays.append(base.reshape(table.shape))
            else:
                arrays.append(base.view(table.dtype))
        execute(arrays, values)
        return tuple(outs or [arrays[table.number] for table in program.results])

    return run


def _is_apart(xp: Any, out: Array, inputs: Sequence[Array]) -> bool:
    return out.flags.c_contiguous and not any(xp.may_share_memory(out, x) for x in inputs)
