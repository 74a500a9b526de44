"""Attention computed in float32, and its gradient, each in one threaded kernel."""

from functools import partial
from typing import Any

import numpy as np

from opsreg.catalogue.nn.attention_steps import by_head
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import Call
from opsreg.core.registry import builtin_kernel

from ...portable.nn.attention import attend, attention_backward
from ...portable.nn.attention_blocks import Attention, scores_dtype
from ...portable.support import sum_to_shape
from ..arrays.strided_copy import dense
from ..jit.compiler import host_is_supported, native_kernel, register_bytes
from ..jit.vectors import CACHE_LINE_BYTES, ITEM
from ..product.float_gemm import PRODUCTS_PER_ELEMENT
from ..product.small_gemm import launch, scratch_chunk, with_dense_rows
from ..threads.pool import chunk_units
from .attention_loops import (
    FEW_ROWS,
    LARGEST_HEAD,
    Form,
    Sizes,
    emit_backward,
    emit_few_queries,
    emit_forward,
)

FEWEST_QUERIES = 8
"""With fewer, most of a strip would be padding."""
MANY_QUERIES = 256
SMALLEST_HEAD = 4
"""The gradient's scratch memory is the same for any size, and would dwarf smaller heads."""
MOST_POSITIONS = 2**30
"""The kernels compare positions as 32-bit integers."""
MASK_COPIES = 4
"""Threads add to copies of a shared bias's gradient. The rounding is the same on any number."""
_UNUSED = np.zeros(1, FLOAT32)


class _Fused(Attention):
    def _suits(self) -> bool:
        """A mask must not broadcast along the keys."""
        has_keys = self.mask is None or self.mask.shape[3] >= self.covered
        return bool(has_keys and self.unlimited < MOST_POSITIONS)

    def _form(self) -> Form:
        kind = None if self.mask is None else "b" if self.mask.dtype.kind == "b" else "f"
        has_queries = self.mask is not None and self.mask.shape[2] > 1
        return Form(register_bytes() // ITEM, bool(self.softcap), kind, has_queries)

    def _sizes(self) -> Sizes:
        (_, heads, queries, size), (_, kv_heads, _, value_size) = self.q.shape, self.v.shape
        shape = kv_heads, heads // kv_heads, queries, size, value_size
        return Sizes(*shape, self.left, self.right, float(self.scale), float(self.softcap))

    def _inputs(self) -> list[Array]:
        mask = _UNUSED if self.mask is None else self.mask
        mask = mask if mask.dtype.kind == "b" else mask.astype(FLOAT32, copy=False)
        spans = np.empty((len(self.q), 2), np.int64)
        spans[:, 0], spans[:, 1] = self.offsets, np.minimum(self.ends, self.covered)
        spans.flags.writeable = False  # so that a program may keep it
        # Each strip of queries reads k and v again, and gaps between their rows slow that.
        of_keys = dense if self.q.shape[2] >= MANY_QUERIES else with_dense_rows
        k, v = map(of_keys, (self.k, self.v))
        return [with_dense_rows(self.q), k, v, with_dense_rows(mask), spans]

    def _products(self) -> int:
        return int(self.q.size * 2 * min(self.covered, self.left + self.right + 1))

    def forward(self, y: Array, scores: Array | None) -> None:
        if not self._suits():
            super().forward(y, scores)
            return
        form, sizes, products = self._form(), self._sizes(), self._products()
        if sizes.queries < FEWEST_QUERIES:
            kernel = native_kernel(emit_few_queries, form._replace(mask_has_queries=False))
            each = -(-sizes.group * sizes.queries // FEW_ROWS)
        else:
            kernel = native_kernel(emit_forward, form)
            each = sizes.group * -(-sizes.queries // form.width)
        units = len(y) * sizes.kv_heads * each
        chunk = chunk_units(units, products // PRODUCTS_PER_ELEMENT)
        launch(kernel, sizes, (*self._inputs(), y), units=units, chunk=chunk, products=products)

    def backward(
        self, g: Array, g_scores: Array | None, dq: Array, dk: Array, dv: Array, dmask: Array | None
    ) -> None:
        # Copies in float32 of a narrower bias's gradient could outgrow the operands too.
        is_narrow = dmask is not None and dmask.shape[2] > 1 and self.mask.dtype != FLOAT32
        if not self._suits() or is_narrow or min(dq.shape[3], dv.shape[3]) < SMALLEST_HEAD:
            super().backward(g, g_scores, dq, dk, dv, dmask)
            return
        form, units = self._form(), len(g) * dk.shape[1]
        chunk, copies = scratch_chunk(units), _UNUSED[None]
        if dmask is not None:
            chunk, copies = self._copies_of(dmask, units, chunk)
        room = self.covered * form.width + CACHE_LINE_BYTES // ITEM
        scratch = np.empty((-(-units // chunk), 2, room), FLOAT32)
        launch(
            native_kernel(emit_backward, form),
            self._sizes()._replace(chunk=chunk, mask_spacing=copies.strides[0] * (len(copies) > 1)),
            (*self._inputs(), with_dense_rows(g), dq, dk, dv, copies[0], scratch),
            units=units,
            chunk=chunk,
            products=3 * self._products(),
        )
        if dmask is not None and not np.may_share_memory(copies, dmask):
            dmask[...] = sum_to_shape(copies.sum(axis=0), dmask.shape)

    def _copies_of(self, dmask: Array, units: int, chunk: int) -> tuple[int, Array]:
        """The units in a chunk, and where to add up a bias's gradient so that no threads meet."""
        if dmask.shape[:2] == self.q.shape[:2]:
            return chunk, dmask[None]
        if dmask.shape[2] == 1 and self.q.shape[1] <= self.k.shape[1] * self.k.shape[3]:
            return chunk, np.zeros((1, *self.q.shape[:2], *dmask.shape[2:]), FLOAT32)
        chunk = -(-units // MASK_COPIES)
        return chunk, np.zeros((-(-units // chunk), *dmask.shape), FLOAT32)


def _is_usual(call: Call) -> bool:
    given: dict[str, Any] = call.arguments
    q, k, v, mask = (given[name] for name in ("q", "k", "v", "mask"))
    sizes = (by_head("q", q, given["q_heads"], "")[3], by_head("v", v, given["kv_heads"], "")[3])
    return (
        not given["scores"]
        and not (given["softcap"] and call.op.gradient_of)
        and scores_dtype(q, k, v, mask) == FLOAT32
        and all(spec.size for spec in (q, k, v))
        and all(isinstance(size, int) and size <= LARGEST_HEAD for size in sizes)
        and host_is_supported()
    )


for _op, _run in (("attention", attend), ("attention_bp", attention_backward)):
    _function = partial(_run, _Fused, np)
    builtin_kernel(_op, function_kernel("cpu", _function, usable=_is_usual, rounds=True))
