"""The native loops of float32 attention.

The scores of a strip of queries are kept transposed, with a lane for each query. So softmax needs
no sum across lanes, and both products read k and v where they lie, with no packing.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opsreg.core.dtypes import BOOL, FLOAT32
from opsreg.formula import clip, exp, tanh, where
from opsreg.formula.expr import Expr

from ..jit.arithmetic import applied
from ..jit.code import F32, I32, Code, Number, Value, Variable
from ..jit.vectors import ITEM, Block, Memory, lane_numbers
from ..product.matrix import SQUARE, Matrix, floats, transpose
from ..product.register_tile import RegisterTile
from ..product.small_gemm import (
    Operand,
    aligned,
    arguments,
    as_float,
    clear,
    filled,
    store_sums,
    tiles,
)

LARGEST_HEAD = 256
BLOCK_KEYS = 96
KEYS_AT_ONCE = 2
FEW_ROWS = 8
"""How many queries of one head of k go together when there are too few for a strip."""
SMALLEST_EXPONENT = -87
"""A smaller weight would be subnormal, which is slow to multiply. The largest weight is 1."""


class Form(NamedTuple):
    """All that compiling depends on."""

    lanes: int
    """In a register."""
    is_capped: bool
    mask: str | None
    """The kind of its dtype: "b" or "f"."""
    mask_has_queries: bool

    @property
    def width(self) -> int:
        """The queries in a strip."""
        return 2 * self.lanes

    @property
    def heights(self) -> tuple[int, ...]:
        return (8 if self.lanes == 16 else 6, 4, 1)


class Sizes(NamedTuple):
    """Numbers to the caller, and values to the kernel."""

    kv_heads: Any
    group: Any
    queries: Any
    size: Any
    value_size: Any
    left: Any
    right: Any
    scale: Any
    softcap: Any
    chunk: Any = 0
    """For a gradient: so many units share one part of the scratch array."""
    mask_spacing: Any = 0
    """The bytes between those chunks' copies of the mask's gradient."""


def _weight(x: Expr) -> Expr:
    return where(x < SMALLEST_EXPONENT, 0, exp(clip(x, SMALLEST_EXPONENT, 0)))


def _shift(largest: Value) -> Value:
    return largest.equals(-math.inf).select(0, largest)


def _scratch(code: Code, rows: int, width: int) -> Matrix:
    return Matrix(code.array(F32, rows * width), width * ITEM)


class _Kernel:
    """What the three kernels share. The arrays are q, k, v, the mask, `spans`, and their own.

    `spans` has two integers for each sequence: its first query's own key, and where its keys end.
    """

    def __init__(self, code: Code, form: Form, own_arrays: int) -> None:
        self.code, self.form = code, form
        self.sizes, operands = arguments(code, Sizes, 5 + own_arrays)
        self.q, self.k, self.v, self.mask, self.spans, *self.own = operands
        self.scale = as_float(self.sizes.scale)
        self.mask_dtype = BOOL if form.mask == "b" else FLOAT32

    def offset(self, batch: Value) -> Value:
        return self.spans.matrix().at(batch).word(0)

    def keys_seen(self, batch: Value, first: Value, count: Value) -> tuple[Value, Value]:
        own, end = self.offset(batch) + first, self.spans.matrix().at(batch).word(1)
        return (own - self.sizes.left).at_least(0), (own + count + self.sizes.right).at_most(end)

    def key_blocks(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        for key in self.code.range(start, stop, BLOCK_KEYS):
            yield key, (stop - key).at_most(BLOCK_KEYS)

    def mask_of(self, batch: Value, head: Value) -> Matrix:
        return self.mask.matrix(batch, head)._replace(across=self.mask_dtype.itemsize)

    def mask_as_float(self, mask: Value) -> Value:
        """The bias, or 1 for a key that a boolean mask hides."""
        return mask if mask.is_float else mask.select(0, filled(self.code, 1, None))

    def read_mask(self, pointer: Value) -> Value:
        return self.mask_as_float(Memory(pointer, self.mask_dtype).first())

    def scaled(self, x: Value) -> Value:
        scaled: Value = x * self.scale
        return scaled

    def masked(self, score: Value, mask: Value | None, ahead: Value) -> Value:
        """`ahead` is how far each key comes after its query's own."""
        if self.form.is_capped:
            cap = as_float(self.sizes.softcap)
            score = applied(tanh, score / cap) * cap
        left, right = (x.cast("trunc", I32) for x in (0 - self.sizes.left, self.sizes.right))
        hidden = (ahead < left) | (ahead > right)
        if mask is not None and self.form.mask == "f":
            score = score + mask
        elif mask is not None:
            hidden = hidden | mask.differs(0)
        return Value.select(hidden, -math.inf, score)


class _Strip:
    """Some adjacent queries of one head."""

    def __init__(self, kernel: _Kernel, batch: Value, head: Value, first: Value) -> None:
        self.kernel, self.batch, self.head, self.first = kernel, batch, head, first
        self.code, self.sizes, self.width = kernel.code, kernel.sizes, kernel.form.width
        self.count = (self.sizes.queries - first).at_most(self.width)
        self.k, self.v = (self.of_keys(each) for each in (kernel.k, kernel.v))
        self.q = self.gathered(kernel.q, self.sizes.size, kernel.scaled)
        self.start, self.stop = kernel.keys_seen(batch, first, self.count)

    def of_queries(self, operand: Operand) -> Matrix:
        return operand.matrix(self.batch, self.head).part(self.first)

    def of_keys(self, operand: Operand) -> Matrix:
        return operand.matrix(self.batch, self.head // self.sizes.group)

    def gathered(
        self, operand: Operand, size: Value, convert: Callable[[Value], Value] = lambda x: x
    ) -> Matrix:
        """These queries' rows as a strip, with zeros in the spare lanes."""
        strip = _scratch(self.code, LARGEST_HEAD, self.width)
        with self.code.when(self.count < self.width):
            clear(strip, size, self.width)
        transpose(strip, self.of_queries(operand), self.count, size, convert)
        return strip

    def zeros(self, size: Value) -> Matrix:
        strip = _scratch(self.code, LARGEST_HEAD, self.width)
        clear(strip, size, self.width)
        return strip

    def variable(self, number: float) -> Variable:
        return Variable(filled(self.code, number, self.width))

    def multiply(
        self, c: Matrix, a: Matrix, b: Matrix, rows: Value, depth: Value, kept: Value | None = None
    ) -> None:
        """c = a @ b, plus c times `kept`."""
        for row, totals in tiles(a, b, rows, depth, self.width, self.kernel.form.heights):
            for i, total in enumerate(totals):
                if kept is not None:
                    total = self.code.math("fma", floats(c.at(row + i), self.width), kept, total)
                c.at(row + i).store(total)

    def score(self, scores: Matrix, key: Value, keys: Value, largest: Variable) -> None:
        """Fill a row of `scores` for each of some keys, and update each query's largest."""
        code, kernel, form = self.code, self.kernel, self.kernel.form
        self.multiply(scores, self.k.part(key), self.q, keys, self.sizes.size)
        mask = kernel.mask_of(self.batch, self.head).part(self.first, key)
        if form.mask_has_queries:
            turned = _scratch(code, BLOCK_KEYS, self.width)
            with code.when(self.count < self.width):
                clear(turned, keys, self.width)
            transpose(turned, mask, self.count, keys, kernel.mask_as_float, kernel.mask_dtype)
        lanes = lane_numbers(code, self.width, I32)
        distance = key - kernel.offset(self.batch) - self.first
        for j in code.range(0, keys):
            bias = None
            if form.mask_has_queries:
                bias = floats(turned.at(j), self.width)
            elif form.mask:
                bias = kernel.read_mask(mask.at(0, j))
            ahead = (distance + j).cast("trunc", I32) - lanes
            score = kernel.masked(floats(scores.at(j), self.width), bias, ahead)
            scores.at(j).store(score)
            largest.value = largest.value.at_least(score)


def _exponentiated(scores: Matrix, keys: Value, shift: Value) -> Value:
    """Turn scores into weights, and give their sum. Rows at once hide each other's latency."""
    code, width = keys.code, shift.lanes or 0
    lanes, shifts = KEYS_AT_ONCE * width, shift.pick([*range(width)] * KEYS_AT_ONCE)
    scores.at(keys).store(filled(code, -math.inf, lanes))
    total = Variable(filled(code, 0, width))
    for j in code.range(0, keys, KEYS_AT_ONCE):
        weights = applied(_weight, floats(scores.at(j), lanes) - shifts)
        scores.at(j).store(weights)
        total.value += weights.fold(operator.add, width)
    return total.value


def emit_forward(code: Code, form: Form) -> None:
    """A unit is a strip. The sums so far are scaled down whenever a larger score turns up."""
    kernel, width = _Kernel(code, form, 1), form.width
    sizes, (y,), scores = kernel.sizes, kernel.own, _scratch(code, BLOCK_KEYS + KEYS_AT_ONCE, width)
    heads, strips = sizes.kv_heads * sizes.group, (sizes.queries + (width - 1)) // width
    for unit in code.units():
        head, first = unit // strips, unit % strips * width
        strip = _Strip(kernel, head // heads, head % heads, first)
        sums, largest, total = strip.zeros(sizes.value_size), *map(strip.variable, (-math.inf, 0))
        for key, keys in kernel.key_blocks(strip.start, strip.stop):
            before = largest.value
            strip.score(scores, key, keys, largest)
            shift = _shift(largest.value)
            kept = applied(_weight, before - shift)
            total.value = total.value * kept + _exponentiated(scores, keys, shift)
            v = strip.v.part(key).transposed()
            strip.multiply(sums, v, scores, sizes.value_size, keys, kept)
        for i in code.range(0, sizes.value_size):
            sums.at(i).store(floats(sums.at(i), width) / total.value.at_least(1))
        transpose(strip.of_queries(y), sums, sizes.value_size, strip.count)


def emit_backward(code: Code, form: Form) -> None:
    """A unit is a head of k and v, so that no other adds to its gradients."""
    kernel = _Kernel(code, form, 6)
    sizes, (*_, dmask, scratch) = kernel.sizes, kernel.own
    part = code.arguments[2] // sizes.chunk
    weights, d = (Matrix(aligned(scratch.matrix(0, part).at(i)), form.width * ITEM) for i in (0, 1))
    dmask = dmask._replace(pointer=dmask.pointer.offset(part * sizes.mask_spacing))
    for unit in code.units():
        batch, first_head = unit // sizes.kv_heads, unit % sizes.kv_heads * sizes.group
        for head in code.range(first_head, first_head + sizes.group):
            for first in code.range(0, sizes.queries, form.width):
                _StripGradient(_Strip(kernel, batch, head, first), weights, d).emit(dmask)


class _StripGradient:
    """Keeps a strip's weights and their gradients for all its keys, so that it needs no y."""

    def __init__(self, strip: _Strip, weights: Matrix, d: Matrix) -> None:
        self.strip, self.weights, self.d = strip, weights, d
        self.code, self.kernel, self.width = strip.code, strip.kernel, strip.width

    def _blocks(self) -> Iterator[tuple[Value, Value, Matrix, Matrix]]:
        for key, keys in self.kernel.key_blocks(self.strip.start, self.strip.stop):
            row = key - self.strip.start
            yield key, keys, self.weights.part(row), self.d.part(row)

    def _exponentiate(self, largest: Value) -> tuple[Value, Value]:
        """Gives softmax's denominators, and the gradient of each query's heaviest weight."""
        total, heaviest = self.strip.variable(0), self.strip.variable(0)
        for _, keys, weights, d in self._blocks():
            part = self.strip.variable(0)
            for j in self.code.range(0, keys):
                score = floats(weights.at(j), self.width)
                weight = applied(_weight, score - _shift(largest))
                weights.at(j).store(weight)
                part.value += weight
                slope = floats(d.at(j), self.width)
                heaviest.value = score.equals(largest).select(slope, heaviest.value)
            total.value += part.value
        return total.value.at_least(1), heaviest.value

    def _weighted_sum(self, origin: Value) -> Value:
        """Relative to the heaviest key's, or a weight near 1 would cancel its own gradient."""
        total = self.strip.variable(0)
        for _, keys, weights, d in self._blocks():
            part = self.strip.variable(0)
            for j in self.code.range(0, keys):
                weight, slope = (floats(each.at(j), self.width) for each in (weights, d))
                part.value += weight * (slope - origin)
            total.value += part.value
        return total.value

    def _padded(self, operand: Operand, size: Value, factor: Number) -> Matrix:
        """These queries' rows, cut into strips."""
        code, width, source = self.code, self.width, self.strip.of_queries(operand)
        room = _scratch(code, LARGEST_HEAD, width)
        for column in code.range(0, size, width):
            block = Block.up_to(column, width, size)
            for row in code.range(0, self.strip.count):
                room.at(column + row).store(block.load(source.row(row)) * factor)
        return room

    def _add(self, target: Matrix, a: Matrix, strips: Matrix, keys: Value, size: Value) -> None:
        """A sum over the queries."""
        heights, count = self.kernel.form.heights, self.strip.count
        for column in self.code.range(0, size, self.width):
            for row, totals in tiles(a, strips.part(column), keys, count, self.width, heights):
                tile = target.part(row, column)
                store_sums(tile, tile, totals, size - column)

    def emit(self, dmask: Operand) -> None:
        strip, kernel, sizes = self.strip, self.kernel, self.strip.sizes
        g, dq, dk, dv, *_ = kernel.own
        g_strip, largest = strip.gathered(g, sizes.value_size), strip.variable(-math.inf)
        for key, keys, weights, d in self._blocks():
            strip.score(weights, key, keys, largest)
            strip.multiply(d, strip.v.part(key), g_strip, keys, sizes.value_size)
        total, origin = self._exponentiate(largest.value)
        mean, share = self._weighted_sum(origin) / total, 1 / total
        q_rows = self._padded(kernel.q, sizes.size, kernel.scale)
        g_rows, sums = self._padded(g, sizes.value_size, 1), strip.zeros(sizes.size)
        for key, keys, weights, d in self._blocks():
            for j in self.code.range(0, keys):
                weight = floats(weights.at(j), self.width) * share
                weights.at(j).store(weight)
                d.at(j).store(weight * (floats(d.at(j), self.width) - origin - mean))
            self._add(strip.of_keys(dv).part(key), weights, g_rows, keys, sizes.value_size)
            self._add(strip.of_keys(dk).part(key), d, q_rows, keys, sizes.size)
            one = filled(self.code, 1, None)
            strip.multiply(sums, strip.k.part(key).transposed(), d, sizes.size, keys, one)
            if kernel.form.mask == "f":
                transpose(strip.of_queries(dmask).part(0, key), d, keys, strip.count, adds=True)
        transpose(strip.of_queries(dq), sums, sizes.size, strip.count, kernel.scaled)


def emit_few_queries(code: Code, form: Form) -> None:
    """As in decoding, with a lane for each key. A unit is some queries that share their keys."""
    kernel = _Kernel(code, form, 1)
    sizes, (y,) = kernel.sizes, kernel.own
    rows = sizes.group * sizes.queries
    parts = (rows + (FEW_ROWS - 1)) // FEW_ROWS
    for unit in code.units():
        batch, shared = unit // parts // sizes.kv_heads, unit // parts % sizes.kv_heads
        first = unit % parts * FEW_ROWS
        queries = _FewQueries(kernel, batch, shared, first, (rows - first).at_most(FEW_ROWS))
        start, stop = kernel.keys_seen(batch, code.constant(0), sizes.queries)
        for key, keys in kernel.key_blocks(start, stop):
            for row in code.range(0, queries.count):
                queries.attend(row, key, keys)
        queries.store(y)


class _FewQueries:
    def __init__(
        self, kernel: _Kernel, batch: Value, shared: Value, first: Value, count: Value
    ) -> None:
        self.kernel, self.batch, self.shared = kernel, batch, shared
        self.first, self.count = first, count
        self.code, self.sizes, self.lanes = kernel.code, kernel.sizes, kernel.form.lanes
        self.q, self.sums = (_scratch(self.code, FEW_ROWS, LARGEST_HEAD) for _ in range(2))
        self.largest, self.total = (_scratch(self.code, FEW_ROWS, 1) for _ in range(2))
        self.scores = _scratch(self.code, BLOCK_KEYS, 1)
        for row in self.code.range(0, count):
            for block in self._blocks(self.sizes.size, self.lanes):
                scaled = block.load(self._row_of(kernel.q, row)) * kernel.scale
                self.q.at(row, block.index).store(scaled)
            for block in self._blocks(self.sizes.value_size, 4 * self.lanes):
                self.sums.at(row, block.index).store(filled(self.code, 0, block.lanes))
            self.largest.at(row).store(filled(self.code, -math.inf, None))
            self.total.at(row).store(filled(self.code, 0, None))

    def _blocks(self, size: Value, lanes: int) -> Iterator[Block]:
        for column in self.code.range(0, size, lanes):
            yield Block.up_to(column, lanes, size)

    def _place(self, row: Value) -> tuple[Value, Value]:
        """A row's head and query."""
        index, queries = self.first + row, self.sizes.queries
        return self.shared * self.sizes.group + index // queries, index % queries

    def _row_of(self, operand: Operand, row: Value) -> Memory:
        head, query = self._place(row)
        return operand.matrix(self.batch, head).row(query)

    def _products(self, row: Value, keys: list[Value]) -> Value:
        k = self.kernel.k.matrix(self.batch, self.shared)
        tile = RegisterTile(filled(self.code, 0, self.lanes), 1, len(keys))
        for block in self._blocks(self.sizes.size, self.lanes):
            q = floats(self.q.at(row, block.index), self.lanes)
            tile.add([q], [block.load(k.row(key)) for key in keys])
        vectors = [total.fold(operator.add, SQUARE) for total in tile.sums()]
        while half := len(vectors) // 2:  # the sum across each vector's lanes, for all at once
            vectors = [
                operator.add(*vectors[i].interleaved(vectors[i + half])) for i in range(half)
            ]
        return vectors[0]

    def _score(self, row: Value, key: Value, keys: Value) -> Value:
        """Fills `scores`, and gives the largest."""
        code, kernel, (head, query) = self.code, self.kernel, self._place(row)
        if kernel.form.mask:
            for j in code.range(0, keys):
                place = kernel.mask_of(self.batch, head).at(query, key + j)
                self.scores.at(j).store(kernel.read_mask(place))
        largest, own = Variable(filled(code, -math.inf, SQUARE)), kernel.offset(self.batch) + query
        for block in self._blocks(keys, SQUARE):
            j = block.index
            products = self._products(row, [key + (j + i).at_most(keys - 1) for i in range(SQUARE)])
            mask = block.load(self.scores.row(0)) if kernel.form.mask else None
            ahead = lane_numbers(code, SQUARE, I32) + (key + j - own).cast("trunc", I32)
            score = block.inside(kernel.masked(products, mask, ahead), -math.inf)
            self.scores.at(j).store(score)
            largest.value = largest.value.at_least(score)
        return largest.value.fold(Value.at_least, 1).lane(0)

    def attend(self, row: Value, key: Value, keys: Value) -> None:
        code, before = self.code, self.largest.at(row).load(F32)
        largest = before.at_least(self._score(row, key, keys))
        shift, part = _shift(largest), Variable(filled(code, 0, SQUARE))
        for j in code.range(0, keys, SQUARE):
            weights = applied(_weight, floats(self.scores.at(j), SQUARE) - shift)
            self.scores.at(j).store(weights)
            part.value += weights
        kept, total = applied(_weight, before - shift), self.total.at(row)
        self.largest.at(row).store(largest)
        total.store(total.load(F32) * kept + part.value.fold(operator.add, 1).lane(0))
        v = self.kernel.v.matrix(self.batch, self.shared).part(key)
        for block in self._blocks(self.sizes.value_size, 4 * self.lanes):
            tile = RegisterTile(filled(code, 0, block.lanes), 1)
            place = self.sums.at(row, block.index)
            for j in code.range(0, keys):
                tile.add([self.scores.at(j).load(F32)], [block.load(v.row(j))])
            place.store(code.math("fma", floats(place, block.lanes), kept, *tile.sums()))

    def store(self, y: Operand) -> None:
        for row in self.code.range(0, self.count):
            total = self.total.at(row).load(F32).at_least(1)
            for block in self._blocks(self.sizes.value_size, self.lanes):
                block.store(self._row_of(y, row), block.load(self.sums.row(row)) / total)
