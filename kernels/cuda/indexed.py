"""Any indexed program, as one launch for each step.

Neighbouring threads take neighbouring positions along the last axis. On a large grid each takes
several along the first, which share the arithmetic of all the other axes.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import cupy
import numpy as np

from opsreg.core.dtypes import FLOATS, INT64, Array
from opsreg.core.kernel import Device, Kernel
from opsreg.formula.expr import Expr, walk
from opsreg.formula.indexed import ALWAYS, Program, Step
from opsreg.formula.reducing import neutral

from ..common.addressing import (
    Launch,
    Nest,
    can_compile,
    combination,
    divisor_words,
    executor,
    table_of,
)
from ..common.indexed import Body, Execute, Loop, bind_indexed, run_indexed
from . import nvrtc
from .faults import checking_indices
from .nvrtc import c_type, struct
from .printer import held_type, literal, operation, statements

THREADS = 256
FULL_GRID = 2**19
"""Twice the threads that the largest GPUs hold at once."""
MOST_PER_THREAD = 8
MOST_TABLES = 64
"""Keeps a kernel's parameters within CUDA's 4 KiB."""


@cache
def kernel_for(formula: Callable[..., Any], name: str = "cuda") -> Kernel:
    return Kernel(name, ("cuda",), partial(bind_indexed, compiled, formula))


def compiled(program: Program, device: Device) -> Execute | None:
    if not can_compile(program, MOST_TABLES):
        return None
    execute = executor(program, partial(_compiled_step, program, device))

    def checked(arrays: Sequence[Array], values: Sequence[Any]) -> None:
        with checking_indices() as flags:
            flag, code = flags.add(program.errors, device.index)
            execute(arrays, values, flag, np.int64(code))

    return checked if program.errors else execute


def launch_formula(formula: Callable[..., Any], *operands: Any, **keywords: Any) -> Any:
    """`run_indexed` on the current device."""
    device = _device(cupy.cuda.runtime.getDevice())
    return run_indexed(compiled, device, formula, *operands, **keywords)


@cache
def _device(index: int) -> Device:
    return Device("cuda", index)


def _compiled_step(
    program: Program, device: Device, step: Step, nest: Nest
) -> Callable[[list[int]], Launch]:
    first, *others = step.shape or (1,)
    per_thread = min(MOST_PER_THREAD, max(1, math.prod(step.shape) // FULL_GRID))
    spacing = -(-first // per_thread)
    threads = spacing * math.prod(others)
    is_long = program.index_dtype == INT64 or threads > 2**30
    source = _source(nest, is_long, bool(program.errors))
    kernel = nvrtc.function(source, _name(nest), device.index)
    grid = (-(-threads // THREADS),)
    head = [threads, spacing, *divisor_words(spacing)]
    head += [word for size in others for word in (size, *divisor_words(size))]

    def launch(words: Array, arguments: Sequence[Any]) -> None:
        kernel(grid, (THREADS,), (words, *arguments))

    return lambda words: partial(launch, struct(head + words))


def _name(nest: Nest) -> str:
    """A profile shows which kernels combine with atomics, and so in no fixed order."""
    combined = (x for x in walk(nest.stores) if x.kind == "store" and x.dtype in FLOATS)
    is_atomic = any(store.value[1] in ("sum", "prod") for store in combined)
    return "opsreg_scatter_add" if is_atomic else "opsreg_indexed"


@lru_cache(maxsize=1024)
def _source(nest: Nest, is_long: bool, has_flag: bool) -> str:
    printer, steps = _Printer(nest, is_long), walk(nest.stores)
    written = {table_of(step) for step in steps if step.kind == "store"}
    tables = [
        f"{'' if table in written else 'const '}char* __restrict__ table{at}"
        for at, table in enumerate(nest.tables)
    ]
    parameters = ["const Words words", *tables, *["long long* flag, long long code"] * has_flag]
    printer.locate()
    # A report from within the loops would be a branch that no load could be moved across.
    printer.lines += ["int fault = -1; long long culprit = 0;"] * has_flag
    printer.print(nest.body(nest.axes[0]))
    printer.lines += ["if (fault >= 0) report(flag, code + fault, culprit);"] * has_flag
    header = f'extern "C" __global__ void __launch_bounds__({THREADS})'
    body = "\n".join([header, f"{_name(nest)}({', '.join(parameters)}) {{", *printer.lines, "}"])
    dtypes = {step.dtype for step in steps if step.dtype is not None}
    return nvrtc.program(["indexed.cuh"], dtypes, {"WORDS": printer.word_count}, body)


class _Printer:
    """The words are the thread count, a divisor for each axis, and then the nest's numbers."""

    def __init__(self, nest: Nest, is_long: bool) -> None:
        self.lines: list[str] = []
        self._axes, self._tables, self._is_long = nest.axes, nest.tables, is_long
        self._index = "long long" if is_long else "int"
        self._words = {x: at for at, x in enumerate(nest.numbers, 1 + 3 * len(nest.axes))}
        self.word_count = 1 + 3 * len(nest.axes) + len(self._words)
        self._names: dict[Expr, str] = {}

    def _quotient(self, x: str, axis: int) -> str:
        size, factor, shift = (f"words.at[{1 + 3 * axis + at}]" for at in range(3))
        return f"({x}) / {size}" if self._is_long else f"quotient({x}, {factor}, {shift})"

    def locate(self) -> None:
        """Find this thread's positions, and as `rest` its first along the first axis."""
        self.lines += [
            f"{self._index} rest = ({self._index})blockIdx.x * {THREADS} + threadIdx.x, outer;",
            "if (rest >= words.at[0]) return;",
        ]
        for axis in range(len(self._axes) - 1, 0, -1):
            self.lines.append(f"outer = {self._quotient('rest', axis)};")
            self._define(
                self._axes[axis], f"rest - outer * ({self._index})words.at[{1 + 3 * axis}]"
            )
            self.lines.append("rest = outer;")

    def _define(self, step: Expr, value: str) -> None:
        name = self._names[step] = f"x{len(self.lines)}"
        self.lines.append(f"{held_type(step.dtype)} {name} = ({held_type(step.dtype)})({value});")

    def print(self, body: Body) -> None:
        for step in body:
            if isinstance(step, Loop):
                self._loop(*step)
            elif step.kind == "store":
                self._store(step)
            else:
                self._define(step, self._value(step, [self._names[arg] for arg in step.args]))

    def _value(self, step: Expr, args: Sequence[str]) -> str:
        match step.kind:
            case "constant":
                return literal(step.value, step.dtype)
            case "number":
                word = f"words.at[{self._words[step]}]"
                return f"__longlong_as_double({word})" if step.dtype in FLOATS else word
            case "load":
                element = f"({held_type(step.dtype)})*{self._address(step)}"
                return element if step.args[0] is ALWAYS else f"{args[0]} ? {element} : {args[1]}"
            case "check":
                self.lines.append(f"if (!{args[0]}) fault = {step.value}, culprit = {args[1]};")
                return args[0]
        return operation(step, args)

    def _address(self, access: Expr) -> str:
        table, offset = self._tables.index(table_of(access)), self._names[access.args[2]]
        return f"element<{c_type(access.dtype)}>(table{table}, {offset})"

    def _store(self, store: Expr) -> None:
        mask, value, _ = (self._names[arg] for arg in store.args)
        address, how, kind = self._address(store), store.value[1], c_type(store.dtype)
        if how is None:
            action = f"*{address} = ({kind}){value};"
        elif how == "sum":
            action = f"add_atomically({address}, {value});"
        else:
            bits = c_type(np.dtype(f"u{store.dtype.itemsize}"))
            update = statements([combination(how, store.dtype)], ["total", value], ["return {};"])
            action = f"update_atomically<{bits}>({address}, [&]({kind} total) {update});"
        self.lines.append(f"if ({mask}) {action}")

    def _loop(self, fold: Expr, body: Body) -> None:
        (counter, term, *_), turn = fold.args, f"turn{len(self.lines)}"
        count, value = self._names[counter.args[0]], turn
        if counter is self._axes[0]:
            count = f"{self._quotient(f'{count} - 1 - rest', 0)} + 1"
            value = f"rest + {turn} * ({self._index})words.at[1]"
        if fold.value != "each":
            self._define(fold, literal(neutral(fold.value, fold.dtype), fold.dtype))
        # With a known count and no inner loop, several turns' loads can be in flight at once.
        unroll = 1 if any(isinstance(step, Loop) for step in body) else 4
        self.lines += [
            f"#pragma unroll {unroll}",
            f"for ({self._index} {turn} = 0, end = {count}; {turn} < end; ++{turn}) {{",
        ]
        self._define(counter, value)
        self.print(body)
        if fold.value != "each":
            total, update = self._names[fold], combination(fold.value, fold.dtype)
            self.lines.append(statements([update], [total, self._names[term]], [total + " = {};"]))
        self.lines.append("}")
