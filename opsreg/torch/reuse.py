"""Decides which calls save values for their backward pass, and keeps their two halves."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from opsreg.core.caches import remember
from opsreg.core.errors import OpError
from opsreg.core.registry import BUILTINS, Registry, has_added_kernels
from opsreg.dispatch.binding import bind_attributes
from opsreg.dispatch.validation import resolve
from opsreg.graph.definitions.halves import Halves
from opsreg.graph.passes.tapes import LAYERS
from opsreg.torch.autograd import gradient_for, narrowed
from opsreg.torch.fake import specs_of
from opsreg.torch.schemas import Schema

CACHED_KINDS = 256


class Reuse:
    def __init__(self, schema: Schema, registry: Registry) -> None:
        self._schema, self._registry = schema, registry
        self._is_layer = schema.op.home is BUILTINS and schema.op.name in LAYERS
        self._may_split = (schema.op.runs_as_definition or self._is_layer) and schema.is_plain
        self._may_split &= bool(schema.op.gradient) and not schema.returns_list
        self._plans = weakref.ref(registry._plans)
        self._found: dict[Any, Halves | None] = {}

    def halves(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Halves | None:
        """The first call of a kind decides for all sizes."""
        if not self._may_split:
            return None
        if self._plans() is not self._registry._plans:  # a kernel may have been added
            self._plans, self._found = weakref.ref(self._registry._plans), {}
        kind = tuple([x if x is None else (x.ndim, x.dtype, x.requires_grad) for x in inputs])
        if kind not in self._found:
            with contextlib.suppress(OpError):  # the call, or its backward, gives the error
                remember(self._found, kind, self._split(inputs, named), CACHED_KINDS)
        return self._found.get(kind)

    def _split(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Halves | None:
        op, registry = self._schema.op, self._registry
        gradient = gradient_for(op, inputs, len(op.outputs))
        if gradient is None or gradient.kept:
            return None
        if not (gradient.op.runs_as_definition or self._is_layer):
            return None
        wanted = tuple(inputs[at].requires_grad for at in gradient.sources)
        whole = (each.unkeyed or each for each in (op, gradient.op))
        if not any(wanted) or any(has_added_kernels(registry, each) for each in whole):
            return None
        specs = specs_of(op, inputs, named, {})
        attributes = bind_attributes(op, self._schema.attributes(named))
        resolve(op, specs, attributes)
        halves = Halves(op, narrowed(gradient.op, wanted), gradient.covered, registry)
        return halves if halves.saves(specs, attributes) else None
