"""What all the plans of one Session share on one device: kernels, weights and limits."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.core import any_size, limits
from opsreg.core.attributes import ExactKey
from opsreg.core.caches import Cache, Opaque, remember
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch
from opsreg.core.kernel import CPU, PORTABLE, Call, Device, Runner
from opsreg.core.limits import require_size
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, Registry, has_added_kernels
from opsreg.core.spec import TensorSpec, is_size
from opsreg.dispatch.arrays import spec_of
from opsreg.dispatch.plan import make_plan
from opsreg.dispatch.validation import resolve
from opsreg.graph.fused import Joined, MakePlan
from opsreg.graph.ir import Node, spec_of_array
from opsreg.graph.runtime.placement import fits_device, host_positions, resident

MAX_TENSOR_BYTES = 2**32
CACHED_CALLS = 4096
CACHED_LATE_CALLS = 512
CACHED_DERIVATIONS = 65536
_SMALL_CONSTANT = 64


class Bound(NamedTuple):
    """A checked call with its kernel."""

    launch: Runner
    device: Device
    outputs: tuple[TensorSpec, ...]
    is_static: bool
    """Whether the outputs' shapes are known before it runs."""


class _Attachments:
    """A cache in which an entry lasts as long as the array that it watches."""

    def __init__(self) -> None:
        self.entries: dict[Any, tuple[weakref.ref[Array], Any]] = {}

    def add(self, key: Any, watched: Array, value: Any) -> None:
        owner = weakref.ref(self)  # a cycle would delay freeing a GPU's memory

        def forget(_: object) -> None:
            if (cache := owner()) is not None:
                cache.entries.pop(key, None)

        self.entries[key] = weakref.ref(watched, forget), value


class _Derivations:
    """Knows derived arrays by how they were made, so it need not keep what they were made from."""

    def __init__(self) -> None:
        self._steps: dict[Any, list[object]] = {}
        """A token for each result, by what is computed and from which tokens."""
        self._arrays: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()
        self._tokens = _Attachments()
        self.uploads = _Attachments()

    def once(
        self, what: Any, constants: Sequence[Array], compute: Callable[[], Sequence[Array]]
    ) -> Sequence[Array]:
        key = (what, *map(self._token, constants))
        tokens = self._steps.get(key, [])
        alive = [self._arrays.get(token) for token in tokens]
        if alive and all(array is not None for array in alive):
            return alive
        results = compute()
        tokens = tokens or [object() for _ in results]
        remember(self._steps, key, tokens, CACHED_DERIVATIONS)
        return [self._shared(*pair) for pair in zip(tokens, results, strict=True)]

    def _token(self, array: Array | None) -> Any:
        if array is None or array.size <= _SMALL_CONSTANT:
            return constant_key(array)
        if id(array) not in self._tokens.entries:
            self._tokens.add(id(array), array, object())
        return self._tokens.entries[id(array)][1]

    def _shared(self, token: object, array: Array) -> Array:
        array = self._arrays.setdefault(token, array)
        if id(array) not in self._tokens.entries:  # it has one if an operand came back as it was
            self._tokens.add(id(array), array, token)
        return array


_OF_DEFINITIONS = _Derivations()
"""A definition has a runtime for each shape, and yet must hold each form of a weight once."""


@attrs.frozen(eq=False)
class Runtime(Opaque):
    """A copy made by `attrs.evolve` shares the weights and their uploads."""

    device: Device = CPU
    registry: Registry | None = None
    max_tensor_bytes: int = MAX_TENSOR_BYTES
    passes: tuple[str, ...] = ()
    compiles_small: bool = False
    """Whether small calls get compiled kernels too: for later sizes, or to join a program."""
    kernel: str | None = None
    """A backend: the portable one allows no other, and the CPU's takes small calls too."""
    streams: dict[str, Iterator[int]] = attrs.field(factory=dict)
    """The keys to come for each seeded random operator. They outlast its plans."""
    _constants: _Derivations = attrs.field()
    _calls: dict[Any, Bound] = attrs.field(factory=dict, init=False)
    _late: weakref.WeakValueDictionary[Any, Cache] = attrs.field(
        factory=weakref.WeakValueDictionary, init=False
    )

    @_constants.default
    def _own_or_shared(self) -> _Derivations:
        return _Derivations() if self.kernel is None else _OF_DEFINITIONS

    def bind(
        self,
        op: OpDef,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        device: Device,
        *,
        folding: bool = False,
    ) -> Bound:
        """Bind on `device`, or on the CPU if the op or its dtypes cannot run there.

        An operand is an array, a TensorSpec or None. That of a host input is a NumPy array.
        A call that is `folding` runs once, and is not worth compiling unless it is large.
        """
        may_grow = (self.compiles_small or self.kernel == "cpu") and not folding
        if any_size.current.recording:
            return self._bound(op, operands, attributes, device, may_grow)
        hosts = host_positions(op, len(operands))
        key = (op, device, may_grow, operands_key(operands, hosts), ExactKey(attributes.values()))
        if (bound := self._calls.get(key)) is None:
            bound = self._bound(op, operands, attributes, device, may_grow)
            remember(self._calls, key, bound, CACHED_CALLS)
        return bound

    def _bound(
        self, op: OpDef, operands: Sequence[Any], attributes: Any, device: Device, may_grow: bool
    ) -> Bound:
        call = checked(op, operands, attributes)
        limit = self.max_tensor_bytes
        if self.kernel is not None:  # a definition's steps obey the Session that calls it
            limit = limits.current.limit
        for spec in call.outputs:
            require_size(spec.shape, spec.dtype, limit)
        if device is not CPU:
            dtypes = (spec.dtype for spec in (*call.inputs, *call.outputs) if spec)
            device = device if all(map(fits_device, dtypes)) and not op.cpu_only else CPU
        registry = self.registry or GLOBAL
        # A small call of a definition must use the kernels of a user's that a large one would.
        is_portable = self.kernel == PORTABLE and not has_added_kernels(registry, op)
        forced = PORTABLE if is_portable else None
        options: Any = {"forced": forced, "may_grow": may_grow}
        planned: MakePlan = partial(make_plan, device=device, registry=registry, **options)
        plan = op.plan(call, planned) if isinstance(op, Joined) else planned(call)
        is_static = are_known(call.outputs)
        launch = plan.launch if is_static else _refusing_past(limit, plan.launch)
        return Bound(launch, device, call.outputs, is_static)

    def late_calls(self, node: Node, device: Device) -> Cache:
        """The kernels, by `operands_key`, of all the nodes like this that bind as they run."""
        key = node.op, device, ExactKey(node.attributes.values())
        return self._late.setdefault(key, Cache(CACHED_LATE_CALLS))

    def forget_calls(self) -> None:
        """For when plans are dropped to free their arrays, which their calls hold too."""
        self._calls.clear()

    def uploaded(self, constant: Array) -> Array:
        """The device's copy of a constant, which is made once and lives as long as the constant."""
        if self.device is CPU:
            return constant
        key = (id(constant), self.device.index)
        if key not in self._constants.uploads.entries:
            self._constants.uploads.add(key, constant, resident(constant, self.device))
        return self._constants.uploads.entries[key][1]

    def once(
        self, what: Any, constants: Sequence[Array], compute: Callable[[], Sequence[Array]]
    ) -> Sequence[Array]:
        """The arrays that `compute` derives from `constants`, shared while any graph holds them."""
        key = what, self.kernel, weakref.ref(self.registry or GLOBAL)
        return self._constants.once(key, constants, compute)


def checked(op: OpDef, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Call:
    specs = []
    for part, operand in zip(op.input_slots(len(operands)), operands, strict=True):
        if isinstance(operand, list) or (operand is None and not part.optional):
            actual = "an empty optional" if operand is None else "a sequence"
            raise Mismatch(part.name, "a tensor", actual).within(op.name, "array")
        is_symbol = type(operand) is any_size.Recorded and not part.host  # which no cache takes
        specs.append(spec_of_array(operand) if is_symbol else spec_of(part, operand))
    return resolve(op, specs, attributes)


def are_known(specs: Sequence[TensorSpec]) -> bool:
    return all(map(is_size, chain.from_iterable([spec.shape for spec in specs])))


def _refusing_past(limit: int, launch: Runner) -> Runner:
    """For shapes that depend on data, in case the kernel has not asked `require_size` itself."""

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        results = launch(inputs, outs)
        for result in results:
            require_size(result.shape, result.dtype, limit)
        return results

    return run


def operands_key(operands: Sequence[Any], hosts: Sequence[int]) -> Any:
    """All that a call's checks and kernel depend on. None for a sequence, which no op takes."""
    try:
        key = [x if x is None else (x.shape, x.dtype) for x in operands]
    except AttributeError:
        return None
    for position in hosts:
        if operands[position] is not None:
            key.append(contents_key(operands[position]))
    return tuple(key)


def constant_key(constant: Array | None) -> Any:
    """Equal for equal constants. A large one is known by its identity, to save reading it."""
    if constant is None or constant.size > _SMALL_CONSTANT:
        return id(constant)
    return constant.shape, constant.dtype, contents_key(constant)


def contents_key(array: Array) -> Any:
    return tuple(np.ravel(array)) if array.dtype.hasobject else array.tobytes()
