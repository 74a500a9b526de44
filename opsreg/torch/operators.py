"""Registers an op with `torch.library`."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from types import NoneType
from typing import Any, cast

import numpy as np
import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from opsreg.core import buffers, draws
from opsreg.core.caches import remember
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.locks import Lock
from opsreg.core.opdef import OpDef, as_tuple, draw_recorder
from opsreg.core.registry import BUILTINS, GLOBAL, Registry, as_registry, lookup
from opsreg.dispatch.execution import execute, execute_arranged
from opsreg.graph.definitions.tracing import has_drawn
from opsreg.torch.autograd import Call, Node
from opsreg.torch.batching import batched
from opsreg.torch.eager import is_ordinary
from opsreg.torch.fake import device_of, fake_results, would_draw
from opsreg.torch.placement import beside
from opsreg.torch.reuse import Reuse
from opsreg.torch.schemas import Schema, host_array, identifier
from opsreg.torch.tensors import TensorBuffers, as_array, as_tensor

NAMESPACE = "opsreg"
CACHED_SIGNATURES = 256
_HOLDING_THE_OP = ("_registry", "_reuse", "schema")
"""The attributes of an operator that refer to its op, and so to its weights."""

_by_name: weakref.WeakValueDictionary[str, "Operator"] = weakref.WeakValueDictionary()
_dispatched: set["Operator"] = set()
"""They stay for good, since a traced or compiled program may know them by name alone."""
_lock = Lock()
_BUFFERS = TensorBuffers()
_ON_THE_CPU = {np.ndarray, NoneType}
_REQUIRES_GRAD = attrgetter("requires_grad")


def function(op: str | OpDef, *, registry: Registry | None = None) -> Callable[..., Any]:
    """The op as a `torch.library` operator, which is called as `execute` is but gives tensors.

    Its schema, its fake kernel for `torch.compile` and its backward come from the declaration.
    """
    name = _registered(op, registry)
    return partial(_call, name) if torch.compiler.is_dynamo_compiling() else _by_name[name]


# Dynamo could follow neither a lookup nor the binding of arguments. It runs the first of these two
# functions while it traces, and records the second as one call.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _registered(op: str | OpDef, registry: Registry | None) -> str:
    home = op.home if isinstance(op, OpDef) and op.home is not BUILTINS else None
    registry = as_registry(home if registry is None else registry)
    return _operator(lookup(registry, op), registry).name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator, unused-ignore]
def _call(name: str, /, *inputs: Any, **keywords: Any) -> Any:
    operator = _by_name[name]
    return operator.schema.op.returned(
        operator.launch(*operator.schema.arguments(inputs, keywords))
    )


def _operator(op: OpDef, registry: Registry) -> "Operator":
    memo = registry._memo if op.home is BUILTINS else op.memo
    if (op, registry) not in memo:
        with _lock:
            memo[op, registry] = memo.get((op, registry)) or Operator(op, registry)
    return cast(Operator, memo[op, registry])


def _weakly(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A method of the operator with this name, for PyTorch's dispatcher to call."""
    reference = weakref.WeakMethod(method)

    def call(*given: Any, **named: Any) -> Any:
        if (alive := reference()) is None:
            raise OpError(f"{NAMESPACE}::{name}: its op has been replaced or dropped", op=name)
        _dispatched.add(_by_name[name])
        return alive(*given, **named)

    return call


def _free_name(op: OpDef) -> str:
    """An op that was declared again gets another name, since a model may still use the first."""
    stem = identifier(op.name) + ("_keyed" if op.unkeyed else "")
    taken = getattr(torch.ops, NAMESPACE)
    names = itertools.chain([stem], (f"{stem}_v{number}" for number in itertools.count(2)))
    return next(name for name in names if not hasattr(taken, name))


class Operator(torch.library.CustomOpDef):  # type: ignore[misc, unused-ignore]
    __slots__ = _HOLDING_THE_OP

    def __init__(self, op: OpDef, registry: Registry) -> None:
        self.schema, self._registry = Schema(op), registry
        self._reuse = Reuse(self.schema, registry)
        self.name = name = _free_name(op)
        # CUDA graphs cannot replay the allocations that CuPy makes.
        tags = [torch.Tag.cudagraph_unsafe, *[torch.Tag.nondeterministic_seeded] * op.random]
        self._register(tags)
        self._node: type[Node] = type(name, (Node,), {})  # a `grad_fn` is named after it
        self._is_as_declared = True
        """Whether a call may go around this operator, to its keyed form or straight to the op."""
        self._may_draw = draws.may_draw(op) and op.unkeyed is None
        self._gives_floats = any("float32" in part.dtypes for part in op.outputs)
        self._draws: dict[str, bool] = {}
        _by_name[name] = self

    def _register(self, tags: Sequence[Any]) -> None:
        """PyTorch never lets go of an operator, so it gets a twin whose slots are empty."""
        name, base = self.name, torch.library.CustomOpDef
        twin = base.__new__(Operator)
        twin.__dict__ = self.__dict__
        run = _weakly(self._run, name)
        base.__init__(twin, NAMESPACE, name, str(self.schema), run, tags)
        self._overload = getattr(getattr(torch.ops, NAMESPACE), name).default
        twin.register_kernel(None, run)
        twin.register_fake(_weakly(self._fake, name))
        twin.register_vmap(_weakly(self._vmap, name))
        self._library = torch.library.Library(NAMESPACE, "FRAGMENT")
        for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
            usual = torch.library.get_kernel(self._overload, key)
            autograd = partial(_weakly(self._autograd, name), usual)
            self._library.impl(name, autograd, key, with_keyset=True)

    def register_kernel(self, device_types: Any, fn: Any = None, /) -> Any:
        self._is_as_declared = False
        return super().register_kernel(device_types, fn)

    def register_autograd(self, backward: Any, /, *, setup_context: Any = None) -> None:
        self._is_as_declared = False
        super().register_autograd(backward, setup_context=setup_context)

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        return _call(self.name, *inputs, **keywords)

    def launch(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """Call it on arranged inputs, with the named arguments that its schema describes."""
        op, tensors = self.schema.op, [x for x in inputs if isinstance(x, torch.Tensor)]
        is_direct = self._may_skip_dispatcher(tensors)
        if is_direct and not (op.random or has_drawn(op)):
            # To ask would cost as much as a new size does. The call's own trace tells as well.
            results = self._launch_directly(inputs, tensors, named)
            if not has_drawn(op):
                return results
        if self._needs_key(inputs, named):
            return self._with_key(inputs, named)
        if is_direct:
            return self._launch_directly(inputs, tensors, named)
        return as_tuple(self._overload(*self.schema.grouped(inputs), **named))

    def _launch_directly(
        self, inputs: Sequence[Any], tensors: Sequence[Any], named: Mapping[str, Any]
    ) -> Sequence[Any]:
        op, backward = self.schema.op, None
        if not (torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors))):
            return self._execute(op, inputs, named)
        if halves := self._reuse.halves(inputs, named):
            op, backward = halves.forward, partial(self._run_backward_half, halves.backward, named)
        call = Call(self.schema.op, named, self._launch_op, backward)
        return self._node.record(call, partial(self._execute, op, inputs, named), inputs)

    def _launch_op(self, op: OpDef, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return _operator(op, self._registry).launch(inputs, named)

    def _may_skip_dispatcher(self, tensors: Sequence[Any]) -> bool:
        if not self._is_as_declared or (forward_ad._current_level >= 0 and _has_tangent(tensors)):
            return False
        return is_ordinary(f"{NAMESPACE}::{self.name}", tensors)

    def _run_backward_half(
        self, half: OpDef, named: Any, inputs: Sequence[Any]
    ) -> list[Any] | None:
        """It is no operator, so it declines a call that something watches or transforms."""
        if self._may_skip_dispatcher([x for x in inputs if x is not None]):
            with contextlib.suppress(OpError):  # the gradient op sees more sizes, and may do better
                return self._execute(half, inputs, named)
        return None

    def _needs_key(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> bool:
        if not (self._may_draw and self._is_as_declared):
            return False
        forms = [(*x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in inputs]
        signature = repr((forms, named))  # a symbolic size has a name, but no hash
        if (found := self._draws.get(signature)) is None:
            found = would_draw(self.schema, inputs, named)
            remember(self._draws, signature, found, CACHED_SIGNATURES)
        return found

    def _with_key(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """Only the key is random, and PyTorch knows how to seed, replay and compile its draw."""
        key = torch.randint(draws.KEY_COUNT, (), device=device_of(self.schema.op, inputs))
        return _operator(draws.keyed(self.schema.op), self._registry).launch([key, *inputs], named)

    def _autograd(self, usual: Any, keyset: Any, /, *given: Any, **named: Any) -> Any:
        """In place of PyTorch's autograd kernel, which would take a tangent for 0."""
        inputs = self.schema.flat(given)
        if self._needs_key(inputs, named):
            return self._returned(self._with_key(inputs, named))
        if self._backward_fn is not None:
            if self._gives_floats and _has_tangent(inputs):
                message = f"{self.name}: a registered backward has no forward-mode differentiation"
                raise OpError(message, op=self.schema.op.name, constraint="gradient")
            return usual.call_boxed(keyset, *given, **named)
        reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

        def run() -> Sequence[Any]:
            # A node turns both modes off, but the outer levels of `torch.func` are yet to record.
            with (
                torch.set_grad_enabled(reverse),
                forward_ad._set_fwd_grad_enabled(forward),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                below = keyset & torch._C._after_autograd_keyset
                return as_tuple(self._overload.redispatch(below, *given, **named))

        with enable_single_level_autograd_function():
            call = Call(self.schema.op, named, self._launch_op)
            return self._returned(self._node.record(call, run, inputs))

    def _vmap(self, info: Any, axes: Any, /, *given: Any, **named: Any) -> Any:
        schema, op = self.schema, self.schema.op

        def run(inputs: Sequence[Any]) -> Any:
            ignores_keys = op.random and op.unkeyed is not None
            draws_anew = ignores_keys or self._needs_key(inputs, named)
            if draws_anew and info.randomness != "different":
                raise OpError(f'{op.name}: vmap needs randomness="different"', op=op.name)
            return self.launch(inputs, named)

        fake = partial(fake_results, schema, named=named)
        results = batched(op, run, fake, info.batch_size, schema.flat(given), schema.flat(axes))
        return self._returned(results), 0

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels by name, so that a module that holds one can be saved whole."""
        op = self.schema.op
        if self._registry is not GLOBAL or lookup(GLOBAL, op.name) is not op:
            raise OpError(f"cannot pickle op {op.name!r}: it is not in the global registry")
        return function, (op.name,)

    def __deepcopy__(self, memo: Any) -> "Operator":
        return self

    def _run(self, /, *given: Any, **named: Any) -> Any:
        inputs = self.schema.flat(given)
        if self._needs_key(inputs, named):  # a call through torch.ops that passed no `_autograd`
            return self._returned(self._with_key(inputs, named))
        return self._returned(self._execute(self.schema.op, inputs, named))

    def _execute(self, op: OpDef, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        try:
            return beside(tensors, buffers.using, _BUFFERS, self._on_arrays, op, inputs, named)
        except Mismatch as mismatch:
            raise mismatch.within(op.name, "array") from None

    def _on_arrays(self, op: OpDef, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        arrays = list(inputs)
        for at, part in enumerate(op.input_slots(len(inputs))):
            if (x := inputs[at]) is not None:
                arrays[at] = host_array(part, x, named) if part.host else as_array(part.name, x)
        attributes, is_on_cpu = self.schema.attributes(named), {*map(type, arrays)} <= _ON_THE_CPU
        if is_on_cpu and not (self.schema.has_host_inputs or draw_recorder.get()):
            results = execute_arranged(op, arrays, attributes, self._registry)
        else:
            results = as_tuple(execute(op, *arrays, registry=self._registry, **attributes))
        return list(map(as_tensor, results))

    def _fake(self, /, *given: Any, **named: Any) -> Any:
        return self._returned(fake_results(self.schema, self.schema.flat(given), named))

    def _returned(self, results: Sequence[Any]) -> Any:
        """In the form that the schema gives."""
        if self.schema.returns_list:
            return list(results)
        return results[0] if len(results) == 1 else tuple(results)


def _has_tangent(inputs: Sequence[Any]) -> bool:
    tensors = (x for x in inputs if isinstance(x, torch.Tensor))
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
