"""Chooses the kernel for a checked call."""

import importlib
import importlib.util
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import attrs
import numpy as np

from opsreg.catalogue import AREA_OF
from opsreg.core import draws
from opsreg.core.any_size import refuse_recording
from opsreg.core.caches import Summarised
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.kernel import PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.limits import LARGEST_BYTES
from opsreg.core.locks import importing
from opsreg.core.opdef import Input, OpDef
from opsreg.core.registry import BUILTINS, GLOBAL, Registry, cached_with_op, registered_kernels
from opsreg.core.services import service
from opsreg.core.spec import is_size
from opsreg.dispatch.memory import detached

SMALL_CALL = 1024
"""A CPU call with no array larger than this never waits for a compiler."""
LARGE_COPY = 2**16
"""A view with this many elements is copied by the tuned strided copy."""


@attrs.frozen
class CallPlan(Summarised):
    """All that a call's signature decides."""

    call: Call
    device: Device
    kernel: Kernel
    launch: Runner
    """The kernel alone. Its device must be current, and its results may be views of its inputs."""
    run: Runner
    """The same with results that share memory with nothing."""
    returns_one: bool
    slots: list[Input]
    """The declaration of each input."""
    has_epilogue: bool = False

    def holders(self) -> list[Any]:
        return [self.launch, self.run, *[x.value for x in self.call.inputs if x]]


def make_plan(
    call: Call,
    device: Device,
    registry: Registry,
    forced: str | None = None,
    *,
    may_grow: bool = False,
    epilogue: Call | None = None,
) -> CallPlan:
    """With `may_grow` a small call compiles too, so that a larger one need not wait later.

    `epilogue` is a formula of the call's result, which the kernel takes in if it can.
    """
    op = call.op
    _require_room(call)
    is_small = forced is None and device.kind == "cpu" and not may_grow and _is_small(call)
    tuned = forced != PORTABLE and not is_small
    for kernel in _candidates(op, device.kind, registry, tuned):
        if forced not in (None, kernel.name):
            continue
        if not kernel.takes_symbols:
            refuse_recording()
        fused = epilogue and kernel.bind_fused and kernel.bind_fused(call, epilogue, device)
        if launch := fused or kernel.bind(call, device):
            compiles = tuned and device.kind == "cpu"
            return CallPlan(
                call,
                device,
                kernel,
                launch=launch,
                run=_on(device, _detaching(launch, compiles) if kernel.returns_views else launch),
                slots=op.input_slots(len(call.inputs)),
                has_epilogue=fused is not None,
                returns_one=len(call.outputs) == 1 and not op.outputs[0].variadic,
            )
    raise OpError(_why_no_kernel(op, device, registry, forced), op=op.name, constraint="kernel")


def _require_room(call: Call) -> None:
    for spec in call.outputs:
        # An empty array's other sizes count, as they do for NumPy.
        sizes: Any = filter(None, filter(is_size, spec.shape))
        if math.prod(sizes) * spec.dtype.itemsize > LARGEST_BYTES:
            mismatch = Mismatch("output", "at most 1 TiB", f"{spec.dtype} of shape {spec.shape}")
            raise mismatch.within(call.op.name, "size")


def _is_small(call: Call) -> bool:
    return all((spec.size or 0) <= SMALL_CALL for spec in (*call.inputs, *call.outputs) if spec)


def _candidates(op: OpDef, kind: str, registry: Registry, tuned: bool) -> list[Kernel]:
    if registry not in (GLOBAL, BUILTINS, op.home):  # the op must not keep it alive
        return kernels_of(op, kind, registry, tuned=tuned)
    return _known_kernels(op, kind, registry, tuned, kernels_state(op, registry))


def kernels_state(op: OpDef, registry: Registry) -> Hashable:
    """It changes when a kernel is added, since a registry's plans are then replaced."""
    return weakref.ref(registry._plans), weakref.ref((op.home or registry)._plans)


@cached_with_op
def _known_kernels(op: OpDef, kind: str, registry: Registry, tuned: bool, _: Any) -> list[Kernel]:
    return kernels_of(op, kind, registry, tuned=tuned)


def kernels_of(op: OpDef, kind: str, registry: Registry, *, tuned: bool = True) -> list[Kernel]:
    """The op's kernels for a kind of device, in order of preference: the portable one is last.

    Without `tuned`, opsreg's own tuned kernels are left out and their compiler is not imported.
    """
    if op.cpu_only and kind != "cpu":
        return []
    own = list(_own_kernels(op, [kind, PORTABLE] if tuned else [PORTABLE], registry))
    builtin = registered_kernels(BUILTINS, op)
    added = [kernel for kernel in registered_kernels(registry, op) if kernel not in builtin]
    by_name: dict[str, Kernel] = {}
    for kernel in (*added, *own):
        if kind in kernel.devices:
            by_name.setdefault(kernel.name, kernel)
    return sorted(by_name.values(), key=lambda kernel: kernel.name == PORTABLE)


def _own_kernels(op: OpDef, backends: Sequence[str], registry: Registry) -> Iterator[Kernel]:
    """opsreg's kernels are named after their backend. One for the op beats one for any formula."""
    if op.unkeyed is not None and not op.runs_as_definition:
        yield Kernel(PORTABLE, ("cpu", "cuda"), partial(_bind_keyed, op.unkeyed, registry))
        return
    for backend in backends:
        _import_kernels(backend, op.family)
        own = [kernel for kernel in registered_kernels(BUILTINS, op) if kernel.name == backend]
        yield from own
        if backend != PORTABLE and _has_portable_kernel(op, BUILTINS):
            for kernel in registered_kernels(BUILTINS, op):
                if kernel.indexed and (module := _import_kernels(backend, "indexed")):
                    yield module.kernel_for(kernel.indexed, "indexed" if own else backend)
        if op.formula is not None and (module := _import_kernels(backend, "formula")):
            yield module.KERNEL
        if op.runs_as_definition or (op.definition and not _has_portable_kernel(op, registry)):
            yield service("definition_kernel")(backend, registry)


def _has_portable_kernel(op: OpDef, registry: Registry) -> bool:
    _import_kernels(PORTABLE, op.family)
    return any(kernel.name == PORTABLE for kernel in registered_kernels(registry, op))


def _bind_keyed(op: OpDef, registry: Registry, call: Call, device: Device) -> Runner:
    """The op's own kernel, drawing what the key decides.

    With a seed, the keys 0, 1, 2 and so on make a stream, which starts with the seed's own result.
    """
    attributes = draws.without_place(call.attributes)
    seed = attributes["seed"] if draws.is_seeded(op, attributes) else None

    def runner(**changed: int | None) -> Runner:
        own = Call(op, call.inputs[1:], attributes | changed, call.outputs)
        return make_plan(own, device, registry).run

    as_called = runner()
    unseeded = as_called if seed is None else runner(seed=None)
    needs_seed = draws.is_users(op) and draws.obeys_keys(op)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        key, *operands = inputs
        if seed is not None and not key:
            return as_called(operands, outs)
        entropy = [int(key) % 2**64 * 2**32 + (seed or 0) % 2**32]
        place = call.attributes[draws.PLACE.name]
        source = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=place))
        launch = runner(seed=int(source.integers(2**31))) if needs_seed else unseeded
        return draws.drawing_from(source, partial(launch, operands, outs))

    return run


@cache
def _import_kernels(backend: str, family: str) -> ModuleType | None:
    """A backend's files are laid out as the catalogue is, but it need not have them all."""
    name = f"opsreg.kernels.{backend}"
    with importing():
        for part in filter(None, (AREA_OF.get(family), family)):
            if not importlib.util.find_spec(name := f"{name}.{part}"):
                return None
        return importlib.import_module(name)


def _why_no_kernel(op: OpDef, device: Device, registry: Registry, forced: str | None) -> str:
    names = [kernel.name for kernel in kernels_of(op, device.kind, registry)]
    if not names:
        return f"{op.name}: it has no kernel for {device.kind}"
    if forced is None or forced in names:
        return f"{op.name}: kernel {forced or names[0]!r} cannot run these dtypes and shapes"
    hint = suggestion(forced, names)
    return f"{op.name}: kernel: expected one of {names} on {device.kind}, got {forced!r}.{hint}"


def copy_of_view(compiles: bool, view: Array) -> Array:
    if compiles and view.size >= LARGE_COPY:
        return service("copied")(view)
    return view.copy()


def _detaching(launch: Runner, compiles: bool) -> Runner:
    copy = partial(copy_of_view, compiles)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        results = launch(inputs, outs)
        return detached(results, inputs, copy) if outs is None else results

    return run


def _on(device: Device, runner: Runner) -> Runner:
    """CuPy works on the current device, which need not be the arrays'."""
    if device.kind == "cpu":
        return runner
    cuda, index = device.xp.cuda, device.index
    current = cuda.runtime.getDevice

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        if current() == index:
            return runner(inputs, outs)
        with cuda.Device(index):
            return runner(inputs, outs)

    return run
