"""Recurrent layers and their gradients.

Each direction runs over a few sequences and a segment of steps at a time. The inputs' share of a
segment is one large product, and the rest is a loop. A gradient keeps only the states between
segments, and runs each segment again just before it goes back through it, unless it is given the
tape of the whole forward pass.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opsreg.catalogue.nn.recurrent import TAPE_BLOCKS, kept_tape_size, tape_size
from opsreg.catalogue.nn.recurrent_steps import Cell, blocks
from opsreg.core.dtypes import Array, compute_dtype

from ..linalg.products import factor_dtype, product
from ..pieces import fitting, pieces
from ..support import allocator, checked_on_host, portable
from .cells import States, advance, halve, reset, reset_back, retreat

FULL_GPU = 2**22
"""The sums of a segment need be no more to keep a GPU busy, or else than y."""
TAPE_BYTES = 2**25
"""What a segment may keep for going back, beyond twice the size of the upstream gradient."""


class Product(NamedTuple):
    """Every step's product with some rows of R, as (steps * batch, size) matrices."""

    rows: slice
    gradient: Array
    factor: Array


class Tape(NamedTuple):
    """What going back needs of some steps, each as (steps, batch, size)."""

    sums: Array
    """Going back replaces them with their gradients."""
    before: States
    after: States


class Layer:
    """One call, with time as the first axis of x and the direction as that of the states."""

    def __init__(
        self,
        op: str,
        xp: Any,
        arrays: Sequence[Array],
        *,
        direction: str,
        batch_first: bool,
        **flags: Any,
    ) -> None:
        x, self.weights, self.recurrence, bias, lengths, *initial = arrays
        self.peepholes = initial.pop() if op == "lstm" else None
        self.op, self.xp, self.flags = op, xp, flags
        self.direction, self.batch_first = direction, batch_first
        self.activations = flags["activations"]
        self.factor = factor_dtype(xp, x.dtype, self.weights.dtype, self.recurrence.dtype)
        self.dtype = compute_dtype(self.factor)
        self.x = self.inside(x)
        self.steps, self.batch, self.features = self.x.shape
        self.directions, self.rows, self.hidden = self.recurrence.shape
        biases = (self.directions, 2 * self.rows)
        self.bias = xp.zeros(biases, self.dtype) if bias is None else self.cast(bias)
        shape = (self.directions, self.batch, self.hidden)
        self.initial = [self._or_zeros(h if h is None else self.inside(h), shape) for h in initial]
        self.dpeepholes: Array | None = None
        if lengths is not None:
            is_whole = (checked_on_host(xp, "lengths", lengths, self.steps) == self.steps).all()
            lengths = None if is_whole else lengths
        self.lengths: Array | None = lengths

    def _or_zeros(self, given: Array | None, shape: tuple[int, ...]) -> Array:
        if given is not None:
            return self.cast(given)
        zeros = allocator(self.xp)(shape, self.dtype)
        zeros[...] = 0
        return zeros

    def cast(self, x: Array) -> Array:
        return x.astype(self.dtype, copy=False)

    def inside(self, x: Array) -> Array:
        """A view of x, y or a state without the effect of batch_first."""
        if not self.batch_first:
            return x
        return x.transpose(1, 2, 0, 3) if x.ndim == 4 else x.swapaxes(0, 1)

    def new(self, make: Any, *sizes: int) -> Array:
        """A y or a state in the caller's layout, from its sizes before the batch."""
        shape = (self.batch, *sizes) if self.batch_first else (*sizes, self.batch)
        return make((*shape, self.hidden), self.factor)

    def is_reversed(self, index: int) -> bool:
        return bool(index) or self.direction == "reverse"

    def as_tape(self, flat: Array, index: int, steps: int, batch: int) -> Tape:
        sums, states = TAPE_BLOCKS[self.op]
        end = steps * batch * sums * self.hidden
        histories = flat[end:].reshape(states, steps + 1, batch, self.hidden)
        earlier, later = tuple(histories[:, :-1]), tuple(histories[:, 1:])
        before, after = (later, earlier) if self.is_reversed(index) else (earlier, later)
        return Tape(flat[:end].reshape(steps, batch, -1), before, after)

    def sequences(self) -> list[slice]:
        return pieces(self.batch, fitting(self.xp, self.rows))

    def segments(self, index: int, size: int) -> list[slice]:
        """In the order in which a direction meets them."""
        return pieces(self.steps, size)[:: -1 if self.is_reversed(index) else 1]

    def operands(self, steps: slice, batch: slice) -> tuple[Array, Array | None]:
        """Some of x with zeros for padding, and which of its steps are inside their sequences."""
        x, active = self.x[steps, batch], None
        if self.lengths is not None:
            times = self.xp.arange(steps.start, steps.stop)[:, None, None]
            x = self.xp.where(active := times < self.lengths[batch, None], x, 0)
        x = x.astype(self.factor, copy=False)
        return x if x.flags.c_contiguous else x.copy(), active

    def unless_empty(self, state: Array, batch: slice) -> Array:
        """A sequence of length 0 ends in a state of 0."""
        return state if self.lengths is None else self.xp.where(self.lengths[batch, None], state, 0)


class Scan:
    """The loop of one direction. A tuned kernel has its own, with the same methods.

    A step adds R h to sums that hold W x and the biases, and applies one formula to them.
    """

    def __init__(self, layer: Layer, index: int) -> None:
        self.layer, self.index = layer, index

    def taped_steps(self, batch: int, room: int) -> int:
        """How many steps of so many sequences can be kept in `room` elements."""
        return int(room // max(1, batch * 4 * self.layer.rows))

    def copy(self, x: Array) -> Array:
        return x.copy()

    def transposed(self, x: Array) -> Array:
        return x.T

    def product(self, a: Array, b: Array) -> Array:
        return product(self.layer.xp, a, b)

    @cached_property
    def _cell(self) -> Cell:
        return Cell.of(self.layer.op, self.index, self.layer.flags)

    @cached_property
    def _recurrence(self) -> tuple[Array, Array]:
        """The rows of R that multiply h, and those that wait for a GRU's reset gate."""
        layer = self.layer
        whole = layer.recurrence[self.index].astype(layer.factor, copy=False)
        waits = layer.op == "gru" and not self._cell.linear_before_reset
        count = layer.rows - waits * layer.hidden
        return whole[:count], whole[count:]

    @cached_property
    def _peepholes(self) -> list[Array]:
        given = self.layer.peepholes
        return [] if given is None else self._blocks(self.layer.cast(given[self.index]))

    @property
    def _width_of_sums(self) -> int:
        """On a tape, a GRU that resets h before its product keeps that h after them."""
        return int(self.layer.rows + self._cell.linear_before_reset * self.layer.hidden)

    def _blocks(self, x: Array) -> list[Array]:
        return blocks(x, x.shape[-1] // self.layer.hidden, self.layer.hidden)

    def swap_candidate_parts(self, sums: Array) -> None:
        """A tape that another kernel may read has a GRU's W x before its R h, unlike this loop."""
        if self._cell.linear_before_reset:
            *_, first, second = self._blocks(sums)
            first[...], second[...] = second, first.copy()

    def _order(self, steps: int) -> range:
        return range(steps)[:: -1 if self.layer.is_reversed(self.index) else 1]

    def empty(self, *shape: int) -> Array:
        return self.layer.xp.empty(shape, self.layer.dtype)

    def _project(self, x: Array, sums: Array) -> None:
        layer, is_split = self.layer, self._cell.linear_before_reset
        rows, hidden = layer.rows, layer.hidden
        from_x, from_h = layer.bias[self.index].reshape(2, rows)
        weights = layer.weights[self.index].astype(layer.factor, copy=False)
        sums[..., :rows] = from_x + from_h
        if is_split:
            sums[..., rows - hidden : rows] = from_h[-hidden:]
            sums[..., rows:] = from_x[-hidden:]
            product(layer.xp, x, weights[-hidden:].T, sums[..., rows:], add=True)
            weights = weights[:-hidden]
        product(layer.xp, x, weights.T, sums[..., : len(weights)], add=True)

    def _steps(
        self, sums: Array, active: Array | None, old: States, new: States, y: Array, resets: Array
    ) -> None:
        """All are by step. A 16-bit product takes h in two halves, so that it is not rounded."""
        xp, cell, (first, last) = self.layer.xp, self._cell, self._recurrence
        order, factor, halves = self._order(len(sums)), first.dtype, []
        active = [None] * len(sums) if active is None else active
        if factor != sums.dtype:
            both = xp.empty((sums.shape[1], 2 * self.layer.hidden), factor)
            first, last = (xp.concatenate([rows, rows], axis=1) for rows in (first, last))
            halve(old[0][order[0]], out=(halves := self._blocks(both)), factor=factor)
        for t in order:
            states, gates = [each[t] for each in old], self._blocks(sums[t])
            product(xp, both if halves else states[0], first.T, sums[t, :, : len(first)], add=True)
            if len(last):
                reset(gates[1], states[0], out=halves or [resets[t]], cell=cell, factor=factor)
                product(xp, both if halves else resets[t], last.T, gates[2], add=True)
            out = [*(each[t] for each in new), y[t], *halves]
            advance(gates, self._peepholes, states, active[t], out=out, cell=cell, factor=factor)

    def forward(self, x: Array, active: Array | None, states: States, y: Array | None) -> States:
        """The states after a segment. Fills y, if there is one."""
        states = tuple(each.copy() for each in states)
        in_place = tuple([each] * len(x) for each in states)
        spare = [self.layer.xp.empty(states[0].shape, x.dtype)] * len(x)
        sums = self.empty(*x.shape[:2], self._width_of_sums)
        self._project(x, sums)
        self._steps(sums, active, in_place, in_place, spare if y is None else y, spare)
        return states

    def record(self, x: Array, active: Array | None, tape: Tape, y: Array | None) -> None:
        sums, resets = tape.sums[..., : self._width_of_sums], tape.sums[..., self._width_of_sums :]
        y = [self.empty(x.shape[1], self.layer.hidden)] * len(x) if y is None else y
        self._project(x, sums)
        self._steps(sums, active, tape.before, tape.after, y, resets)

    def taped(
        self, x: Array, active: Array | None, states: States, y: Array = None, flat: Array = None
    ) -> Tape:
        """Runs a segment from these states. Its tape is in `flat`, or else in new memory."""
        layer, (steps, batch, _) = self.layer, x.shape
        flat = self.empty(tape_size(layer.op, steps, batch, layer.hidden)) if flat is None else flat
        tape = layer.as_tape(flat, self.index, steps, batch)
        for history, state in zip(tape.before, states, strict=True):
            history[self._order(steps)[0]] = state
        self.record(x, active, tape, y)
        return tape

    def backward(
        self, tape: Tape, active: Array | None, g: Array, dstates: States
    ) -> tuple[States, Array, list[Product]]:
        """The gradients of the states before a segment, of its W x, and of its products with R."""
        layer, cell, (first, last) = self.layer, self._cell, self._recurrence
        xp, old, spare = layer.xp, tape.before, self.empty(*g.shape[1:])
        sums, resets = tape.sums[..., : self._width_of_sums], tape.sums[..., self._width_of_sums :]
        active = [None] * len(g) if active is None else active
        dstates = tuple(each.copy() for each in dstates)
        dpeepholes = self.empty(*g.shape[:2], len(self._peepholes) * layer.hidden)
        for t in reversed(self._order(len(g))):  # each step's sums become their gradients
            before, gates = [each[t] for each in old], self._blocks(sums[t])
            read = [gates[0], None, gates[2]] if len(last) else gates
            out = [*(gates[::2] if len(last) else gates), *self._blocks(dpeepholes[t]), *dstates]
            retreat(read, self._peepholes, before, active[t], g[t], *dstates, out=out, cell=cell)
            if len(last):
                product(xp, gates[2], last, spare)
                reset_back(gates[1], *before, spare, *dstates, out=[gates[1], *dstates], cell=cell)
            product(xp, sums[t, :, : len(first)], first, dstates[0], add=True)
        if layer.dpeepholes is not None:
            layer.dpeepholes[self.index] += dpeepholes.sum(axis=(0, 1), dtype=np.float64)
        d, count = as_matrix(sums), len(first)
        products = [Product(slice(count), d[:, :count], as_matrix(old[0]))]
        if len(last):
            products.append(Product(slice(count, None), d[:, count:], as_matrix(resets)))
        if cell.linear_before_reset:
            d = xp.concatenate([d[:, : 2 * layer.hidden], d[:, count:]], axis=1)
        return dstates, d, products


ScanMaker: TypeAlias = Callable[[Layer, int], Scan]


def as_matrix(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])


def run_layer(op: str, scan_of: ScanMaker, xp: Any, *arrays: Array, **options: Any) -> States:
    layer = Layer(op, xp, arrays, **options)
    y = layer.new(allocator(xp), layer.steps, layer.directions)
    finals = [layer.new(allocator(xp), layer.directions) for _ in layer.initial]
    for index in range(layer.directions if layer.hidden else 0):
        scan = scan_of(layer, index)
        for batch in layer.sequences():
            states = tuple(each[index, batch] for each in layer.initial)
            each = (batch.stop - batch.start) * max(layer.rows, layer.features)
            size = min(fitting(xp, each), max(FULL_GPU, y.size) // each)
            for steps in layer.segments(index, size):
                part = layer.inside(y)[steps, index, batch]
                states = scan.forward(*layer.operands(steps, batch), states, part)
            for final, state in zip(finals, states, strict=True):
                layer.inside(final)[index, batch] = layer.unless_empty(state, batch)
    return (y, *finals)


def run_taped(op: str, scan_of: ScanMaker, xp: Any, *arrays: Array, **options: Any) -> States:
    layer, new, batch = Layer(op, xp, arrays, **options), allocator(xp), slice(None)
    size = kept_tape_size(op, layer.steps, layer.batch, layer.hidden)
    tapes = new((layer.directions, size), layer.dtype)
    if not size:
        return (*run_layer(op, scan_of, xp, *arrays, **options), tapes)
    layer.factor = layer.dtype  # as for the gradient
    y = layer.new(new, layer.steps, layer.directions)
    finals = [layer.new(new, layer.directions) for _ in layer.initial]
    x, active = layer.operands(slice(0, layer.steps), batch)
    for index in range(layer.directions):
        states, part = tuple(each[index] for each in layer.initial), layer.inside(y)[:, index]
        scan = scan_of(layer, index)
        tape = scan.taped(x, active, states, part, tapes[index])
        scan.swap_candidate_parts(tape.sums)
        for final, history in zip(finals, tape.after, strict=True):
            state = history[0 if layer.is_reversed(index) else -1]
            layer.inside(final)[index] = layer.unless_empty(state, batch)
    return (y, *finals, tapes)


class _Gradients:
    """The gradients of a layer's inputs, which grow as it goes back through each segment."""

    def __init__(self, layer: Layer, g: Array, g_finals: Sequence[Array]) -> None:
        self.layer, self.g, self.g_finals = layer, layer.inside(g), g_finals
        zeros = partial(layer.xp.zeros, dtype=layer.dtype)
        self.x = zeros(layer.inside(layer.x).shape)
        self.weights, self.recurrence = zeros(layer.weights.shape), zeros(layer.recurrence.shape)
        self.bias = zeros((layer.directions, 2, layer.rows))
        self.initial = [layer.new(layer.xp.zeros, layer.directions) for _ in layer.initial]
        if layer.peepholes is not None:
            layer.dpeepholes = layer.xp.zeros(layer.peepholes.shape, np.float64)

    def add(self, scan: Scan, batch: slice, whole: Tape | None) -> None:
        layer, index = self.layer, scan.index
        room = (TAPE_BYTES + 2 * self.g.nbytes) // layer.dtype.itemsize
        segments = layer.segments(index, scan.taped_steps(batch.stop - batch.start, room))
        starts = [tuple(each[index, batch] for each in layer.initial)]
        for steps in segments[:-1] if whole is None else ():
            starts.append(scan.forward(*layer.operands(steps, batch), starts[-1], None))
        dstates = tuple(
            layer.unless_empty(layer.cast(layer.inside(each)[index, batch]), batch)
            for each in self.g_finals
        )
        for steps in reversed(segments):
            dstates = self._add_segment(scan, steps, batch, whole or starts.pop(), dstates)
        for gradient, dstate in zip(self.initial, dstates, strict=True):
            layer.inside(gradient)[index, batch] = dstate

    def _add_segment(
        self, scan: Scan, steps: slice, batch: slice, source: Tape | States, dstates: States
    ) -> States:
        """`source` is the tape of all the steps, or else the states before these."""
        layer, index, xp = self.layer, scan.index, self.layer.xp
        x, active = layer.operands(steps, batch)
        g = layer.cast(self.g[steps, index, batch])
        if isinstance(source, Tape):  # its sums are copied, since it may be gone back through again
            before, after = (tuple(each[steps, batch] for each in states) for states in source[1:])
            tape = Tape(scan.copy(source.sums[steps, batch]), before, after)
            scan.swap_candidate_parts(tape.sums)
        else:
            tape = scan.taped(x, active, source)
        dstates, dinputs, products = scan.backward(tape, active, g, dstates)
        dx = scan.product(dinputs, layer.cast(layer.weights[index]))
        layer.inside(self.x)[steps, batch] += dx.reshape(x.shape)
        self.weights[index] += scan.transposed(scan.product(as_matrix(x).T, dinputs))
        ones = xp.ones((1, len(dinputs)), layer.dtype)  # a product sums columns fastest
        (dbias,) = scan.product(ones, dinputs)
        self.bias[index, 0] += dbias
        for rows, gradient, factor in products:
            self.recurrence[index, rows] += scan.transposed(scan.product(factor.T, gradient))
            own = dbias if gradient is dinputs else scan.product(ones, gradient)[0]
            self.bias[index, 1, rows] += own
        return dstates


def run_backward(op: str, scan_of: ScanMaker, xp: Any, *arrays: Array, **options: Any) -> States:
    """A tape may come between the layer's inputs and the upstream gradients."""
    count, (g, *g_finals) = 8 if op == "lstm" else 6, arrays[-1 - TAPE_BLOCKS[op][1] :]
    tapes = arrays[count] if len(arrays) > count + 1 + len(g_finals) else None
    layer = Layer(op, xp, arrays[:count], **options)
    layer.factor = layer.dtype  # gradients that pass through many steps would underflow in 16 bits
    d = _Gradients(layer, g, g_finals)
    for index in range(layer.directions if layer.hidden else 0):
        scan, tape = scan_of(layer, index), None
        if tapes is not None and tapes.size:
            tape = layer.as_tape(tapes[index], index, layer.steps, layer.batch)
        for batch in layer.sequences():
            d.add(scan, batch, tape)
    dbias = d.bias.reshape(layer.bias.shape)
    by_input = (d.x, d.weights, d.recurrence, dbias, None, *d.initial, layer.dpeepholes)
    pairs = zip(by_input, arrays[:count], strict=False)
    return tuple(each for each, given in pairs if each is not None and given is not None)


KERNELS = {"{}": run_layer, "{}_bp": run_backward, "_{}": run_taped, "_{}_bp": run_backward}
"""By the form of the op's name."""

for _op in TAPE_BLOCKS:
    for _name, _run in KERNELS.items():
        portable(_name.format(_op))(partial(_run, _op, Scan))
