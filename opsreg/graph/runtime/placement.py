"""Which nodes stay on the host when a graph runs on a GPU, and how values cross."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np

from opsreg.core import streams
from opsreg.core.dtypes import BOOL, REALS, Array, DType, as_dtypes
from opsreg.core.errors import OpError
from opsreg.core.kernel import Device
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, cached_with_op, lookup
from opsreg.core.services import service
from opsreg.dispatch.arrays import is_cupy
from opsreg.graph.ir import ABSENT, Graph, Identity, Node, is_maps

_DEVICE_DTYPES = REALS + as_dtypes(["bool", "complex64", "complex128"])
_SHAPE_READERS = ("shape_of", "size")


def fits_device(dtype: DType) -> bool:
    """CuPy holds neither strings nor the narrow types."""
    return dtype in _DEVICE_DTYPES


def reads_only_shapes(op: object) -> bool:
    return isinstance(op, OpDef) and op.name in _SHAPE_READERS and lookup(BUILTINS, op.name) is op


def stand_in(like: Any) -> Array:
    """A host array of some shape that takes no memory."""
    return np.ndarray(like.shape, BOOL, b"\0", 0, (0,) * len(like.shape))


def moved(value: Any, device: Device) -> Any:
    """A value on `device`, copied if it is elsewhere. What CuPy cannot hold stays on the host."""
    if is_cupy(value):
        if device.kind == "cpu":
            return value.get()
        if value.data.device_id == device.index:
            return value
    elif isinstance(value, list) and not is_maps(value):
        return [moved(element, device) for element in value]
    elif device.kind == "cpu" or not hasattr(value, "dtype") or not fits_device(value.dtype):
        return value
    with device.xp.cuda.Device(device.index):
        return device.xp.asarray(value)


def resident(constant: Array, device: Device) -> Array:
    """Like `moved`, for a host array whose copy is kept for later runs."""
    if device.kind == "cpu" or not fits_device(constant.dtype):
        return constant
    with device.xp.cuda.Device(device.index):
        return streams.resident(constant)


def with_one_wait(run: Callable[..., Any], *arguments: Any) -> Any:
    """Runs steps on a GPU, and checks their indices at the end. Until then a bad one gives zeros.

    After an error they run again with each check in its place, which names the first cause.
    """
    with suppress(OpError), service("checking_indices")():
        return run(*arguments)
    return run(*arguments)


@cached_with_op
def host_positions(op: OpDef, count: int) -> tuple[int, ...]:
    """Which of an op's inputs are read on the host wherever it runs."""
    return tuple(position for position, part in enumerate(op.input_slots(count)) if part.host)


def _inputs(node: Node, *, host: bool) -> list[str]:
    hosts = host_positions(node.op, len(node.inputs)) if isinstance(node.op, OpDef) else ()
    return [name for position, name in enumerate(node.inputs) if (position in hosts) == host]


def host_nodes(graph: Graph, fed_on_host: Collection[str]) -> set[Node]:
    """The nodes that the host can compute alone, and whose results it needs: shape arithmetic."""
    available = {ABSENT, *graph.constants, *fed_on_host}
    candidates = set()
    for node in graph.nodes:
        is_plain = isinstance(node.op, OpDef | Identity)
        if _never_on_device(node) or (is_plain and available.issuperset(_inputs(node, host=False))):
            candidates.add(node)
            available.update(node.outputs)
    needed: set[str] = set()
    chosen = set()
    for node in reversed(graph.nodes):
        if _never_on_device(node) or (node in candidates and not needed.isdisjoint(node.outputs)):
            chosen.add(node)
            needed.update(() if reads_only_shapes(node.op) else node.inputs)
        else:
            needed.update(_inputs(node, host=True))
    return chosen


def _never_on_device(node: Node) -> bool:
    return isinstance(node.op, OpDef) and (node.op.cpu_only or reads_only_shapes(node.op))


def data_inputs(graph: Graph) -> set[str]:
    """The values that are more than a shape or the like, and so belong on the device."""
    return set(graph.outputs).union(*(_inputs(node, host=False) for node in graph.nodes))
