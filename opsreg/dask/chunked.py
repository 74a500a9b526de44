"""`execute` on Dask arrays: every check now, and one ordinary call for each block later."""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import getitem
from typing import Any, TypeAlias

import attrs
import dask.array
import dask.config
import dask.utils
import numpy as np

from opsreg.core.dtypes import FLOAT64, FLOATS, Array, DType, compute_dtype
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import Call, Device, Kernel
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.registry import BUILTINS, Registry, add_kernel, lookup, registered_kernels
from opsreg.dask.blocks import Layout, Placement, Sizes, is_blockwise, layouts
from opsreg.dispatch.arrays import as_arrays, dask_spec, is_dask, spec_of
from opsreg.dispatch.binding import bind
from opsreg.dispatch.execution import execute
from opsreg.dispatch.plan import make_plan
from opsreg.dispatch.validation import resolve

da: Any = dask.array
Chunks: TypeAlias = tuple[Sizes, ...]


def execute_chunked(
    name: str | OpDef,
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    out: Any,
    kernel: str | None,
    registry: Registry,
) -> Any:
    op = lookup(registry, name)
    if not is_blockwise(op) and (op.definition is None or op.random):
        raise _refusal(op, "its declaration does not say that it works block by block")
    if out is not None:
        raise Mismatch("out", "none with Dask arrays", type(out).__name__).within(op.name, "out")
    arrays, call, device = _checked(op, inputs, keywords)
    if kernel is not None:
        make_plan(call, device, registry, kernel)
    for layout in layouts(call):
        operands = [p and _spread(x, p) for x, p in zip(arrays, layout.inputs, strict=True)]
        chunks = _common_chunks(call, layout, operands)
        if layout.holds(call, [axis for axis, sizes in enumerate(chunks) if len(sizes) > 1]):
            task = _Task.of(call, registry, kernel, layout, chunks)
            results = tuple(_outputs(call, task, operands, chunks, device))
            return op.returned(results)
    if op.definition is not None and op.along is None:
        raise _refusal(op, "its definition is not plainly independent across these chunks")
    raise _refusal(op, "its constraints or its shape rule do not hold for these chunks")


def _refusal(op: OpDef, reason: str) -> OpError:
    advice = "Call .compute() on them first, or use dask.array.map_blocks"
    error = OpError(f"it cannot run on Dask arrays, because {reason}. {advice}")
    return error.within(op.name, "dask")


def _checked(
    op: OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Array], Call, Device]:
    values, attributes = bind(op, inputs, keywords)
    # An empty array of the chunks' type stands in for each, to settle the device and scalars.
    stand_ins, device = as_arrays(op, [x._meta if is_dask(x) else x for x in values])
    arrays = [x if is_dask(x) else other for x, other in zip(values, stand_ins, strict=True)]
    specs = []
    for part, x in zip(op.input_slots(len(arrays)), arrays, strict=True):
        specs.append(dask_spec(x) if is_dask(x) else spec_of(part, x))
        if is_dask(x) and math.isnan(x.size):
            mismatch = Mismatch(part.name, "known chunk sizes (see compute_chunk_sizes)", x.shape)
            raise mismatch.within(op.name, "dask")
    return arrays, resolve(op, specs, attributes), device


def _spread(x: Array, place: Placement) -> Array:
    if is_dask(x) and x.size == 0:  # Dask will not rechunk every empty array
        x = x._meta.reshape(x.shape)
    return _reshaped(x if is_dask(x) else da.from_array(x, -1, name=False), place.spread, place)


def _reshaped(x: Array, shape: Sizes, place: Placement) -> Array:
    """From one of a placement's shapes to the other."""
    if x.shape == shape:
        return x
    if not place.keeps_axes:  # Dask cannot do every reshape, and this is only ever a parameter
        whole = x.rechunk(-1).to_delayed().item()
        return da.from_delayed(whole.reshape(shape), shape, meta=x._meta)
    squeezed = x[tuple(0 if n == 1 else slice(None) for n in x.shape)]
    return squeezed[tuple(None if n == 1 else slice(None) for n in shape)]


def _common_chunks(call: Call, layout: Layout, operands: Sequence[Array]) -> Chunks:
    """Cut wherever any operand is cut, except along the axes that the op mixes."""
    shape, mixed = layout.shape, layout.mixed
    present = [x for x in operands if x is not None]
    chunks = []
    for axis, size in enumerate(shape):
        cut = [x.chunks[axis] for x in present if x.shape[axis] == size and axis not in mixed]
        ends = sorted({0, size}.union(*map(accumulate, cut)))
        chunks.append(tuple(b - a for a, b in pairwise(ends)) or (0,))
    # Joining blocks along one axis must not gather the array: cut the other axes to make up.
    dtype = call.outputs[0].dtype
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    if mixed and math.prod(map(max, chunks)) * dtype.itemsize > limit:
        wanted = tuple(-1 if axis in mixed else "auto" for axis in range(len(shape)))
        return tuple(da.core.normalize_chunks(wanted, shape, limit, dtype))
    return tuple(chunks)


@attrs.frozen(eq=False)
class _Task:
    """Runs the op on one block of each input, and gives one block of each output."""

    op: str | OpDef
    added_kernels: tuple[Kernel, ...]
    """With the op, they go to workers, which have run none of the caller's declarations."""
    keywords: Mapping[str, Any]
    layout: Layout
    sums: tuple[Sizes, ...]
    """For each output, the cut axes that it is broadcast along: a block holds part of its sum."""
    dtypes: tuple[DType, ...]
    registry: Registry = attrs.field(init=False)

    @classmethod
    def of(
        cls, call: Call, registry: Registry, kernel: str | None, layout: Layout, chunks: Chunks
    ) -> "_Task":
        op, builtin = call.op, registered_kernels(BUILTINS, call.op)
        added = tuple(each for each in registered_kernels(registry, op) if each not in builtin)
        sums = tuple(
            tuple(axis for axis, n in enumerate(place.spread) if n == 1 and len(chunks[axis]) > 1)
            for place in layout.outputs
        )
        pairs = zip(call.outputs, sums, strict=True)
        dtypes = tuple(FLOAT64 if axes else spec.dtype for spec, axes in pairs)
        sent = op.name if BUILTINS._ops.get(op.name) is op else op
        return cls(sent, added, {**call.attributes, "kernel": kernel}, layout, sums, dtypes)

    @registry.default
    def _with_added_kernels(self) -> Registry:
        if isinstance(self.op, str) and not self.added_kernels:
            return BUILTINS
        registry = Registry(BUILTINS)
        for kernel in reversed(self.added_kernels):
            add_kernel(registry, lookup(registry, self.op), kernel)
        return registry

    def __reduce__(self) -> tuple[Any, ...]:
        """The registry stays behind, and is made again."""
        return _Task, attrs.astuple(self, recurse=False)[:-1]

    def __call__(self, *parts: Array) -> tuple[Array, ...]:
        block = np.broadcast_shapes(*(part.shape for part in parts if part is not None))
        inputs = [
            place and self._widened(part).reshape(place.own_block(block))
            for part, place in zip(parts, self.layout.inputs, strict=True)
        ]
        results = as_tuple(execute(self.op, *inputs, registry=self.registry, **self.keywords))
        return tuple(
            result.reshape(place.spread_block(block)).astype(dtype, copy=False)
            for result, place, dtype in zip(results, self.layout.outputs, self.dtypes, strict=True)
        )

    def _widened(self, part: Array) -> Array:
        """A partial sum of 16-bit floats could overflow or cancel before the whole is known."""
        is_partial = any(self.sums) and part.dtype in FLOATS
        return part.astype(compute_dtype(part.dtype), copy=False) if is_partial else part


def _outputs(
    call: Call, task: _Task, operands: Sequence[Array], chunks: Chunks, device: Device
) -> Iterator[Array]:
    def cut(x: Array) -> Array:
        return x.rechunk(tuple(1 if n == 1 else c for n, c in zip(x.shape, chunks, strict=True)))

    metas = [device.xp.empty((0,) * len(chunks), dtype) for dtype in task.dtypes]
    inputs = [x if x is None else cut(x) for x in operands]
    # A name of its own spares Dask from hashing the task, which may hold a user's functions.
    name = f"opsreg-{uuid.uuid4().hex}"
    tuples = da.map_blocks(task, *inputs, chunks=chunks, meta=metas[0], name=name)
    for index, place in enumerate(task.layout.outputs):
        own = [(1,) * len(c) if n == 1 else c for n, c in zip(place.spread, chunks, strict=True)]
        y = tuples.map_blocks(getitem, index, chunks=tuple(own), meta=metas[index])
        if axes := task.sums[index]:
            y = y.sum(axes, keepdims=True).astype(call.outputs[index].dtype)
        yield _reshaped(y, place.own, place)
