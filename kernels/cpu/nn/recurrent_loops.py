"""The native loops of the recurrent layers: products with packed weights, and the gates.

Sequences never meet, so each thread takes some of them through every step without waiting.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from opsreg.core.dtypes import FLOAT32
from opsreg.formula import exp, maximum, sigmoid, tanh, where
from opsreg.formula.expr import Expr, as_number, input_at

from ..jit.arithmetic import computed
from ..jit.code import F32, I8, Code, Value
from ..jit.vectors import ITEM, Block, blocks
from ..product.matrix import Matrix, transpose
from ..product.small_gemm import Operand, arguments, clear, store_sums, tiles

HEIGHTS = (6, 4, 2, 1)
BLOCK_DEPTH = 64
"""Longer sums go in blocks, which keeps their rounding small and a strip in the nearest cache."""
BLOCK_ROWS = 96


class Kind(enum.Enum):
    TANH = enum.auto()
    RELU = enum.auto()
    LSTM = enum.auto()
    GRU = enum.auto()
    LINEAR_GRU = enum.auto()
    """With linear_before_reset."""


GRUS = (Kind.GRU, Kind.LINEAR_GRU)
GATES = {Kind.TANH: 1, Kind.RELU: 1, Kind.LSTM: 4, Kind.GRU: 2, Kind.LINEAR_GRU: 2}
"""How many share one product with h. A GRU's candidate has a product of its own."""


class Extents(NamedTuple):
    """Of a product. They are integers to the caller, and values to the kernel."""

    rows: Any
    depth: Any
    columns: Any


class Steps(NamedTuple):
    count: Any
    hidden: Any


def emit_packing(code: Code, width: int, transposed: bool) -> None:
    """Cuts a matrix, or its transpose, into strips with zeros past the last column."""
    sizes, (source, strips) = arguments(code, Extents, 2)
    for index in code.units():
        strip, first = strips.matrix(0, index), index * width
        columns = (sizes.columns - first).at_most(width)
        if transposed:
            with code.when(columns < width):
                clear(strip, sizes.depth, width)
            transpose(strip, source.matrix().part(first), columns, sizes.depth)
        else:
            block = Block.up_to(first, width, sizes.columns)
            for k in code.range(0, sizes.depth):
                strip.at(k).store(block.load(source.matrix().row(k)))


def _multiply(
    c: Matrix, initial: Matrix, a: Matrix, b: Operand, sizes: Extents, index: Value, width: int
) -> None:
    """One strip of c = initial + a @ b."""
    code, column = index.code, index * width
    for done in code.range(0, sizes.depth, BLOCK_DEPTH):
        depth, is_first = (sizes.depth - done).at_most(BLOCK_DEPTH), done.equals(0)
        start = Matrix(*map(is_first.select, initial[:2], c[:2]))
        strip = Matrix(b.matrix(0, index).pointer, width * ITEM).part(done)
        for row, totals in tiles(a.part(0, done), strip, sizes.rows, depth, width, HEIGHTS):
            store_sums(c.part(row, column), start.part(row, column), totals, sizes.columns - column)


def emit_projection(code: Code, width: int) -> None:
    """c = bias + a @ b. A unit is a strip of a block of rows."""
    sizes, (c, bias, a, b) = arguments(code, Extents, 4)
    across = (sizes.columns + (width - 1)) // width
    for unit in code.units():
        row = unit // across * BLOCK_ROWS
        block = sizes._replace(rows=(sizes.rows - row).at_most(BLOCK_ROWS))
        target, initial, factor = (each.matrix().part(row) for each in (c, bias, a))
        _multiply(target, initial, factor, b, block, unit % across, width)


class Arrays(NamedTuple):
    """A loop's arrays, of which a layer may leave some unused. Most are (steps, batch, size)."""

    sums: Any
    """W x plus biases, to which R h is added. Going back replaces them with their gradients."""
    active: Any
    old_h: Any
    old_c: Any
    h: Any
    c: Any
    y: Any
    """Or its gradient."""
    extra: Any
    """A GRU's reset h, or its R h for the candidate, which going back replaces likewise."""
    bias: Any
    """What the product into `extra` or `dc` starts from."""
    dh: Any
    dc: Any
    """For a GRU, room for the gradient of the reset h."""


class _Step:
    """One step of some sequences, with each array as a matrix."""

    def __init__(self, operands: Sequence[Operand], t: Value, hidden: Value, width: int) -> None:
        self.code, self.t, self.hidden, self.width = t.code, t, hidden, width
        start, stop = self.code.arguments[2:]
        self.rows = stop - start
        *matrices, self.gate_strips, self.candidate_strips = operands
        self.of = Arrays._make(x.matrix(0, t).part(start) for x in matrices)

    def gates(self, count: int) -> list[Matrix]:
        return [self.of.sums.part(0, self.hidden * i) for i in range(count)]

    def multiply(
        self, c: Matrix, a: Matrix, b: Operand, shape: Sequence[int], initial: Matrix | None = None
    ) -> None:
        """c += a @ b, or c = initial + a @ b. b's `shape` is in multiples of the hidden size."""
        sizes = Extents(self.rows, self.hidden * shape[0], self.hidden * shape[1])
        count = (sizes.columns + (self.width - 1)) // self.width
        for i in self.code.range(0, count):
            # Every other step goes backwards, and so starts with the strips that are in cache.
            index = (self.t & 1).equals(0).select(i, count - 1 - i)
            _multiply(c, initial or c, a, b, sizes, index, self.width)

    def apply(
        self,
        formula: Callable[..., Sequence[Expr]],
        inputs: Sequence[Matrix],
        outputs: Sequence[Matrix],
        idle: Sequence[tuple[Matrix, Matrix | None]] = (),
    ) -> None:
        """Past the end of its sequence a row gets the copies in `idle` instead. None is zeros."""
        code, expressions = self.code, formula(*map(input_at, range(len(inputs))))
        for row in code.range(0, self.rows):
            is_active = self.of.active.at(row).load(I8).differs(0)
            with code.when(is_active):
                for block in blocks(code, self.hidden, FLOAT32, unroll=2):
                    values = computed(expressions, [block.load(each.row(row)) for each in inputs])
                    for output, value in zip(outputs, values, strict=True):
                        block.store(output.row(row), value)
            with code.when(~is_active):
                for column in code.range(0, self.hidden):
                    for target, source in idle:
                        zero = code.constant(0, F32)
                        value = zero if source is None else source.at(row, column).load(F32)
                        target.at(row, column).store(value)


def _steps(code: Code, width: int) -> Iterator[_Step]:
    sizes, operands = arguments(code, Steps, len(Arrays._fields) + 2)  # and R's two parts
    for t in code.range(0, sizes.count):
        yield _Step(operands, t, sizes.hidden, width)


def _sigmoid_slope(x: Expr) -> Expr:
    """y * (1 - y) would lose its digits where the gate saturates."""
    tail = exp(-abs(x))
    return tail / ((1 + tail) * (1 + tail))


def _tanh_slope(x: Expr) -> Expr:
    return 4 * _sigmoid_slope(2 * x)


def _lstm(admit: Expr, emit: Expr, keep: Expr, candidate: Expr, old: Expr) -> list[Expr]:
    c = sigmoid(keep) * old + sigmoid(admit) * tanh(candidate)
    h = sigmoid(emit) * tanh(c)
    return [h, h, c]


def _lstm_backward(*inputs: Expr) -> list[Expr]:
    admit, emit, keep, candidate, old, c, g, dh, dc = inputs
    dh = dh + g
    dc = dc + dh * sigmoid(emit) * _tanh_slope(c)
    return [
        dc * tanh(candidate) * _sigmoid_slope(admit),
        dh * tanh(c) * _sigmoid_slope(emit),
        dc * old * _sigmoid_slope(keep),
        dc * sigmoid(admit) * _tanh_slope(candidate),
        as_number(0),
        dc * sigmoid(keep),
    ]


def _gru(update: Expr, candidate: Expr, old: Expr) -> list[Expr]:
    return [sigmoid(-update) * tanh(candidate) + sigmoid(update) * old] * 2


def _gru_backward(update: Expr, candidate: Expr, old: Expr, g: Expr, dh: Expr) -> list[Expr]:
    dh = dh + g
    return [
        dh * (old - tanh(candidate)) * _sigmoid_slope(update),
        dh * sigmoid(-update) * _tanh_slope(candidate),
        dh * sigmoid(update),
    ]


def _linear_gru(update: Expr, reset: Expr, inputs: Expr, recalled: Expr, old: Expr) -> list[Expr]:
    return _gru(update, inputs + sigmoid(reset) * recalled, old)


def _linear_gru_backward(*inputs: Expr) -> list[Expr]:
    update, reset, from_x, recalled, old, g, dh = inputs
    dupdate, d, dh = _gru_backward(update, from_x + sigmoid(reset) * recalled, old, g, dh)
    return [dupdate, d * recalled * _sigmoid_slope(reset), d, d * sigmoid(reset), dh]


def _reset_backward(reset: Expr, old: Expr, d: Expr, dh: Expr) -> list[Expr]:
    return [d * old * _sigmoid_slope(reset), dh + d * sigmoid(reset)]


def _elman(kind: Kind, x: Expr) -> list[Expr]:
    if kind is Kind.RELU:
        return [maximum(x, 0)] * 2
    # No gate damps an error in this h, so near 1 it is worth a form with half of tanh's rounding.
    size = 1 - 2 * sigmoid(-2 * abs(x))
    return [where(abs(x) > 1, where(x < 0, -size, size), tanh(x))] * 2


def _elman_backward(kind: Kind, x: Expr, g: Expr, dh: Expr) -> list[Expr]:
    slope = _tanh_slope(x) if kind is Kind.TANH else where(x > 0, 1, 0)
    return [(dh + g) * slope, as_number(0)]


def emit_forward(code: Code, kind: Kind, width: int) -> None:
    for step in _steps(code, width):
        of = step.of
        outputs, idle = [of.h, of.y], [(of.h, of.old_h), (of.y, None)]
        step.multiply(of.sums, of.old_h, step.gate_strips, (1, GATES[kind]))
        update, reset, candidate = step.gates(3)
        if kind is Kind.LSTM:
            inputs = [*step.gates(4), of.old_c]
            step.apply(_lstm, inputs, [*outputs, of.c], [*idle, (of.c, of.old_c)])
        elif kind is Kind.LINEAR_GRU:
            step.multiply(of.extra, of.old_h, step.candidate_strips, (1, 1), of.bias)
            step.apply(_linear_gru, [update, reset, candidate, of.extra, of.old_h], outputs, idle)
        elif kind is Kind.GRU:
            inputs = [reset, of.old_h]
            step.apply(lambda r, h: [sigmoid(r) * h], inputs, [of.extra], [(of.extra, None)])
            step.multiply(candidate, of.extra, step.candidate_strips, (1, 1))
            step.apply(_gru, [update, candidate, of.old_h], outputs, idle)
        else:
            step.apply(partial(_elman, kind), [of.sums], outputs, idle)


def emit_backward(code: Code, kind: Kind, width: int) -> None:
    """The arrays' steps are in the order of going back. Each step adds its products to dh."""
    for step in _steps(code, width):
        of = step.of
        gates = step.gates(GATES[kind] + (kind in GRUS))
        idle: list[tuple[Matrix, Matrix | None]] = [(gate, None) for gate in gates]
        if kind is Kind.LSTM:
            inputs = [*gates, of.old_c, of.c, of.y, of.dh, of.dc]
            step.apply(_lstm_backward, inputs, [*gates, of.dh, of.dc], idle)
        elif kind is Kind.LINEAR_GRU:
            inputs, outputs = [*gates, of.extra, of.old_h, of.y, of.dh], [*gates, of.extra, of.dh]
            step.apply(_linear_gru_backward, inputs, outputs, [*idle, (of.extra, None)])
            step.multiply(of.dh, of.extra, step.candidate_strips, (1, 1))
        elif kind is Kind.GRU:
            update, reset, candidate = gates
            inputs = [update, candidate, of.old_h, of.y, of.dh]
            step.apply(_gru_backward, inputs, [update, candidate, of.dh], idle)
            step.multiply(of.dc, candidate, step.candidate_strips, (1, 1), of.bias)
            step.apply(_reset_backward, [reset, of.old_h, of.dc, of.dh], [reset, of.dh])
        else:
            inputs = [of.sums, of.y, of.dh]
            step.apply(partial(_elman_backward, kind), inputs, [of.sums, of.dh], idle)
        step.multiply(of.dh, of.sums, step.gate_strips, (GATES[kind], 1))
