"""Registers an op with `torch.library`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opsreg.core.errors import Mismatch, OpError
from opsreg.core.locks import Lock
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.registry import BUILTINS, GLOBAL, Registry, as_registry, lookup
from opsreg.dispatch.execution import execute
from opsreg.torch.backward import Backward
from opsreg.torch.eager import is_ordinary, with_autograd
from opsreg.torch.fake import fake_results
from opsreg.torch.placement import beside
from opsreg.torch.schemas import Schema, host_array, identifier
from opsreg.torch.tensors import as_array, as_tensor

NAMESPACE = "opsreg"

_operators: dict[tuple[OpDef, Registry], "Operator"] = {}
_by_name: dict[str, "Operator"] = {}
_lock = Lock()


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
    given, named = operator.schema.arguments(inputs, keywords)
    results = as_tuple(operator.launch(given, named))
    is_one = len(results) == 1 and not operator.schema.op.outputs[0].variadic
    return results[0] if is_one else results


def _operator(op: OpDef, registry: Registry) -> "Operator":
    with _lock:
        if (op, registry) not in _operators:
            _operators[op, registry] = Operator(op, registry)
        return _operators[op, registry]


def _free_name(op: OpDef) -> str:
    """An op that was declared again gets another name, since a model may still use the first."""
    stem, taken = identifier(op.name), getattr(torch.ops, NAMESPACE)
    names = itertools.chain([stem], (f"{stem}_v{number}" for number in itertools.count(2)))
    return next(name for name in names if not hasattr(taken, name))


class Operator(torch.library.CustomOpDef):  # type: ignore[misc, unused-ignore]
    def __init__(self, op: OpDef, registry: Registry) -> None:
        self.schema, self._registry = Schema(op), registry
        self.name = name = _free_name(op)
        # CUDA graphs cannot replay the allocations that CuPy makes.
        tags = [torch.Tag.cudagraph_unsafe, *[torch.Tag.nondeterministic_seeded] * op.random]
        super().__init__(NAMESPACE, name, str(self.schema), self._run, tags)
        self._overload = getattr(getattr(torch.ops, NAMESPACE), name).default
        self.register_kernel(None, self._run)
        self.register_fake(self._fake)
        backward = Backward(self.schema, partial(_operator, registry=registry))
        self.register_autograd(backward, setup_context=backward.setup_context)
        self._has_lists = self.schema.returns_list or not self.schema.is_plain
        self._direct = with_autograd(name, self._run, backward)
        _by_name[name] = self

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        return _call(self.name, *inputs, **keywords)

    def launch(self, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Call it with the arguments that its schema describes."""
        is_direct = not self._has_lists and is_ordinary(given)
        return (self._direct if is_direct else self._overload)(*given, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels by name, so that a module that holds one can be saved whole."""
        op = self.schema.op
        if self._registry is not GLOBAL or lookup(GLOBAL, op.name) is not op:
            raise OpError(f"cannot pickle op {op.name!r}: it is not in the global registry")
        return function, (op.name,)

    def __deepcopy__(self, memo: Any) -> "Operator":
        return self

    def _run(self, /, *given: Any, **named: Any) -> Any:
        op, arranged = self.schema.op, self.schema.arranged(given)
        tensors = [x for part, x in arranged if x is not None and not part.host]
        with beside(tensors):
            try:
                inputs = [
                    x
                    if x is None
                    else host_array(part, x, named)
                    if part.host
                    else as_array(part.name, x)
                    for part, x in arranged
                ]
                attributes = self.schema.attributes(named)
                results = execute(op, *inputs, registry=self._registry, **attributes)
                return self._returned(list(map(as_tensor, as_tuple(results))))
            except Mismatch as mismatch:
                raise mismatch.within(op.name, "array") from None

    def _fake(self, /, *given: Any, **named: Any) -> Any:
        return self._returned(fake_results(self.schema, given, named))

    def _returned(self, results: list[Any]) -> Any:
        """In the form that the schema gives."""
        if self.schema.returns_list:
            return results
        return results[0] if len(results) == 1 else tuple(results)
