"""What is known of a call without its data, for tensors whose sizes may be symbols."""

import contextlib
from collections.abc import Mapping, Sequence
from itertools import chain, filterfalse
from typing import Any

import torch

from opsreg.core.errors import Mismatch, OpError
from opsreg.core.opdef import Input, OpDef
from opsreg.core.spec import Dim, TensorSpec, is_size, shared_spec
from opsreg.dispatch.arrays import spec_of
from opsreg.dispatch.binding import bind_attributes
from opsreg.dispatch.validation import resolve
from opsreg.graph.definitions.tracing import call_draws
from opsreg.torch.schemas import Schema, host_array
from opsreg.torch.tensors import dtype_name, torch_dtype


def would_draw(schema: Schema, inputs: Sequence[Any], named: Mapping[str, Any]) -> bool:
    attributes = bind_attributes(schema.op, schema.attributes(named))
    try:
        specs = specs_of(schema.op, inputs, named, _symbols(inputs))
    except OpError:
        return False  # it is refused when it runs
    return call_draws(schema.op, specs, attributes)


def device_of(op: OpDef, inputs: Sequence[Any]) -> Any:
    """The one device of a call's tensors."""
    device = None
    for part, x in zip(op.input_slots(len(inputs)), inputs, strict=True):
        if isinstance(x, torch.Tensor):
            if device is not None and x.device != device:
                mismatch = Mismatch(part.name, f"a tensor on {device}", f"one on {x.device}")
                raise mismatch.within(op.name, "device")
            device = x.device
    return device or "cpu"


def fake_results(schema: Schema, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """A symbol goes to the rule as a named dimension. If that leaves a size open, all are fixed."""
    op, symbols = schema.op, _symbols(inputs)
    attributes = bind_attributes(op, schema.attributes(named))
    outputs = None
    if symbols:
        with contextlib.suppress(OpError):  # the actual sizes decide whether it is an error
            outputs = resolve(op, specs_of(op, inputs, named, symbols), attributes).outputs
    if outputs is None or any(_is_open(dim, symbols) for spec in outputs for dim in spec.shape):
        outputs = resolve(op, specs_of(op, inputs, named, {}), attributes).outputs
    device = device_of(op, inputs)
    return [
        torch.empty([_size(d, symbols) for d in y.shape], dtype=torch_dtype(y.dtype), device=device)
        for y in outputs
    ]


def _symbols(inputs: Sequence[Any]) -> dict[str, Any]:
    shapes = [x.shape for x in inputs if isinstance(x, torch.Tensor)]
    sizes = filterfalse(is_size, chain.from_iterable(shapes))
    return {str(size): size for size in sizes if not str(size).isdecimal()}


def _is_open(dim: Dim, symbols: Mapping[str, Any]) -> bool:
    return not isinstance(dim, int) and dim not in symbols


def specs_of(
    op: OpDef, inputs: Sequence[Any], named: Mapping[str, Any], symbols: Mapping[str, Any]
) -> list[TensorSpec | None]:
    def dim(size: Any) -> Dim:
        return str(size) if str(size) in symbols else int(size)

    def spec(part: Input, x: Any) -> TensorSpec | None:
        if x is None or part.host:
            return spec_of(part, x if x is None else host_array(part, x, named))
        return shared_spec(tuple(map(dim if symbols else int, x.shape)), dtype_name(x.dtype))

    return list(map(spec, op.input_slots(len(inputs)), inputs))


def _size(dim: Dim, symbols: Mapping[str, Any]) -> Any:
    if _is_open(dim, symbols):  # even with fixed inputs, so the data decides it
        return torch.library.get_ctx().new_dynamic_size()
    return symbols[dim] if isinstance(dim, str) else dim
