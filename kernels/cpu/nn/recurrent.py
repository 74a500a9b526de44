"""Recurrent layers with the usual gates, computed in float32, and their gradients."""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opsreg.core import buffers, threads
from opsreg.core.dtypes import FLOAT32, Array, compute_dtype
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import Call
from opsreg.core.registry import builtin_kernel
from opsreg.core.weights import prepared

from ...portable.nn.cells import States
from ...portable.nn.recurrent import KERNELS, Layer, Product, Scan, Tape, as_matrix
from ..arrays.strided_copy import copied
from ..jit.compiler import host_is_supported, native_kernel, register_bytes
from ..product.float_gemm import PRODUCTS_PER_ELEMENT, multiplied
from ..product.small_gemm import launch, with_dense_rows
from ..threads.pool import WAKE_ELEMENTS, chunk_units
from .recurrent_loops import (
    BLOCK_ROWS,
    GATES,
    GRUS,
    Arrays,
    Extents,
    Kind,
    Steps,
    emit_backward,
    emit_forward,
    emit_packing,
    emit_projection,
)

FEWEST_ROWS = 4
"""For fewer steps of all sequences together, packing the weights pays only if they are kept."""
_ALWAYS = np.ones(1, bool)
_UNUSED = np.zeros(1, FLOAT32)


def _strip_width() -> int:
    """A tile of six rows then takes 24 of AVX-512's 32 registers, or 12 of AVX2's 16."""
    return 64 if register_bytes() == 64 else 16


def _aligned_empty(*shape: int) -> Array:
    """A program aligns all that is in its arena."""
    return (buffers.empty if buffers.recorder() else buffers.aligned_empty)(shape, FLOAT32)


@cache
def _packer(index: int, rows: range, transposed: bool, width: int) -> Callable[[Array], Array]:
    """Cuts some rows of one direction's weights into strips. Being cached, it can be a key."""

    def pack(weights: Array) -> Array:
        matrix = with_dense_rows(weights[index, rows.start : rows.stop].astype(FLOAT32, copy=False))
        depth, columns = matrix.T.shape if transposed else matrix.shape
        strips = _aligned_empty(-(-columns // width), depth, width)
        kernel, units = native_kernel(emit_packing, width, transposed), len(strips)
        sizes, chunk = Extents(0, depth, columns), chunk_units(units, strips.size)
        products = strips.size * PRODUCTS_PER_ELEMENT
        launch(kernel, sizes, (matrix, strips), units=units, chunk=chunk, products=products)
        return strips

    return pack


def _kind(op: str, activations: tuple[str, ...], attributes: Any) -> Kind | None:
    gru = Kind.LINEAR_GRU if attributes.get("linear_before_reset") else Kind.GRU
    usual: dict[str, dict[tuple[str, ...], Kind]] = {
        "rnn": {("tanh",): Kind.TANH, ("relu",): Kind.RELU},
        "gru": {("sigmoid", "tanh"): gru},
        "lstm": {("sigmoid", "tanh", "tanh"): Kind.LSTM},
    }
    return next((kind for own, kind in usual[op].items() if activations in (own, own * 2)), None)


class _CompiledScan(Scan):
    def __init__(self, layer: Layer, index: int) -> None:
        super().__init__(layer, index)
        kind = _kind(layer.op, layer.activations, layer.flags)
        assert kind is not None
        self._kind, self._width = kind, _strip_width()
        split = GATES[kind] * layer.hidden
        self._parts = range(split), range(split, layer.rows)
        """The rows of R for the gates, and for a GRU's candidate."""
        from_x, from_h = layer.bias[index].reshape(2, layer.rows)
        self._bias, self._candidate_bias = from_x + from_h, from_h[split:].copy()
        if kind is Kind.LINEAR_GRU:
            self._bias[split:] = from_x[split:]
        self._bias.flags.writeable = self._candidate_bias.flags.writeable = False  # for a program

    def taped_steps(self, batch: int, room: int) -> int:
        return int(room // (batch * (self.layer.rows + 3 * self.layer.hidden)))

    def copy(self, x: Array) -> Array:
        return copied(x)

    def transposed(self, x: Array) -> Array:
        """NumPy would add a view several times as slowly."""
        return copied(x.T)

    def swap_candidate_parts(self, sums: Array) -> None:
        """They are in a tape's order already."""

    def empty(self, *shape: int) -> Array:
        return _aligned_empty(*shape)

    def product(self, a: Array, b: Array) -> Array:
        return multiplied(a, b)

    def _strips(self, weights: Array, rows: range, transposed: bool) -> Array:
        if not rows:
            return _UNUSED
        pack = _packer(self.index, rows, transposed, self._width)
        kept = prepared(weights, pack)
        return pack(weights) if kept is None else kept

    @cached_property
    def _input_strips(self) -> Array:
        return self._strips(self.layer.weights, range(self.layer.rows), True)

    @cached_property
    def _forward_strips(self) -> list[Array]:
        return [self._strips(self.layer.recurrence, rows, True) for rows in self._parts]

    @cached_property
    def _backward_strips(self) -> list[Array]:
        return [self._strips(self.layer.recurrence, rows, False) for rows in self._parts]

    def _project(self, x: Array, sums: Array) -> None:
        strips = self._input_strips
        sizes = Extents(x.shape[0] * x.shape[1], x.shape[2], self.layer.rows)
        units, products = -(-sizes.rows // BLOCK_ROWS) * len(strips), math.prod(sizes)
        launch(
            native_kernel(emit_projection, self._width),
            sizes,
            (as_matrix(sums), self._bias, as_matrix(x), strips),
            units=units,
            chunk=chunk_units(units, products // PRODUCTS_PER_ELEMENT),
            products=products,
        )

    def _loop(
        self, emit: Callable[..., None], arrays: Arrays, strips: list[Array], is_reversed: bool
    ) -> None:
        steps, batch, _ = arrays.sums.shape
        ordered = [x[::-1] if is_reversed and x.ndim == 3 else x for x in arrays]
        products = arrays.sums.size * self.layer.hidden
        # Each share reads all the weights at every step, so there are no more than threads.
        is_large = products >= WAKE_ELEMENTS * PRODUCTS_PER_ELEMENT
        shares = threads.get_num_threads() if is_large else 1
        launch(
            native_kernel(emit, self._kind, self._width),
            Steps(steps, self.layer.hidden),
            (*ordered, *strips),
            units=batch,
            chunk=-(-batch // shares),
            products=products,
        )

    def _arrays(self, tape: Tape, active: Array | None, y: Array) -> Arrays:
        """For going forward. Without room for them, each step overwrites the last one's values."""
        (old, new), rows, extra = (tape.before, tape.after), self.layer.rows, _UNUSED
        if self._kind in GRUS:
            extra = tape.sums[..., rows:] if tape.sums.shape[2] > rows else np.empty_like(old[0])
        steps = tape.sums[..., :rows], _ALWAYS if active is None else active
        states = old[0], old[-1], new[0], new[-1]
        return Arrays(*steps, *states, y, extra, self._candidate_bias, _UNUSED, _UNUSED)

    def record(self, x: Array, active: Array | None, tape: Tape, y: Array | None) -> None:
        y = self.empty(x.shape[1], self.layer.hidden) if y is None else y
        arrays = self._arrays(tape, active, y)
        self._project(x, arrays.sums)
        self._loop(emit_forward, arrays, self._forward_strips, self.layer.is_reversed(self.index))

    def forward(self, x: Array, active: Array | None, states: States, y: Array | None) -> States:
        states = tuple(map(copied, states))
        self.record(x, active, Tape(self.empty(*x.shape[:2], self.layer.rows), states, states), y)
        return states

    def backward(
        self, tape: Tape, active: Array | None, g: Array, dstates: States
    ) -> tuple[States, Array, list[Product]]:
        dstates = tuple(each.copy() for each in dstates)
        arrays = self._arrays(tape, active, with_dense_rows(g))._replace(
            bias=np.zeros(self.layer.hidden, FLOAT32),
            dh=dstates[0],
            dc=dstates[1] if self._kind is Kind.LSTM else np.empty_like(dstates[0]),
        )
        is_reversed = not self.layer.is_reversed(self.index)
        self._loop(emit_backward, arrays, self._backward_strips, is_reversed)
        dsums, h = as_matrix(arrays.sums), as_matrix(arrays.old_h)
        if self._kind not in GRUS:
            return dstates, dsums, [Product(slice(None), dsums, h)]
        gates, candidate = (slice(rows.start, rows.stop) for rows in self._parts)
        extra = as_matrix(arrays.extra)
        last = (dsums[:, candidate], extra) if self._kind is Kind.GRU else (extra, h)
        return dstates, dsums, [Product(gates, dsums[:, gates], h), Product(candidate, *last)]


def _scan(layer: Layer, index: int) -> Scan:
    if layer.steps * layer.batch < FEWEST_ROWS:
        pack = _packer(index, range(layer.rows), True, _strip_width())
        if prepared(layer.weights, pack) is None:
            return Scan(layer, index)
    return _CompiledScan(layer, index)


def _is_usual(op: str, call: Call) -> bool:
    given = call.arguments
    factors = [given[name] for name in ("x", "weights", "recurrence")]
    is_unusual = given["clip"] is not None or given.get("peepholes") or given.get("input_forget")
    return (
        not is_unusual
        and _kind(op, given["activations"], given) is not None
        and compute_dtype(*(spec.dtype for spec in factors)) == FLOAT32
        and all(spec.size for spec in factors)
        and host_is_supported()
    )


for _op in ("rnn", "gru", "lstm"):
    for _name, _run in KERNELS.items():
        _function, _usable = partial(_run, _op, _scan, np), partial(_is_usual, _op)
        _kernel = function_kernel("cpu", _function, usable=_usable, rounds=True)
        builtin_kernel(_name.format(_op), _kernel)
