"""What is under test: a registered kernel on a device, or any callable."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import Device, require_cupy
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.registry import BUILTINS, Registry
from opsreg.dispatch.arrays import spec_of, view_of
from opsreg.dispatch.binding import bind_attributes
from opsreg.dispatch.execution import execute
from opsreg.dispatch.outputs import run_into
from opsreg.dispatch.plan import CallPlan, kernels_of, make_plan
from opsreg.dispatch.validation import resolve
from opsreg.graph.runtime.placement import fits_device


class Crash(Exception):
    """The process that runs an implementation died, or gave no answer in time."""


@attrs.frozen(eq=False)
class Subject:
    name: str
    device: Device
    registry: Registry
    function: Callable[..., Any] | None = None
    """None for the registered kernel called `name`."""
    is_own: bool = False
    """Whether it is one of opsreg's kernels, which promise more than is asked of others."""
    is_runtime: bool = False
    """Whether `function` stands for a whole ONNX runtime."""

    @cached_property
    def takes_out(self) -> bool:
        if self.function is None:
            return True
        try:
            return "out" in inspect.signature(self.function).parameters
        except ValueError:  # a function written in C
            return False

    def can_hold(self, case: Case) -> bool:
        """Whether the case means anything to this subject."""
        if self.function is not None and case.reads_out:
            return False
        arrays = (*case.data.values(), *case.outputs)
        return self.device.kind == "cpu" or all(fits_device(x.dtype) for x in arrays)

    def run(self, case: Case, inputs: Sequence[Array], outs: Sequence[Array] = ()) -> list[Any]:
        """The results, as arrays wherever they can be viewed as such."""
        options: dict[str, Any] = {"out": tuple(outs) if outs[1:] else outs[0]} if outs else {}
        with warnings.catch_warnings(), np.errstate(all="warn", under="ignore"):
            warnings.simplefilter("error" if self.is_own else "ignore", RuntimeWarning)
            if self.function is not None:
                returned = self.function(*inputs, **options, **case.attributes)
            elif self.device.kind != "cpu" and not case.data:
                plan = self._plan(case, inputs)
                returned = run_into(plan, inputs, outs) if outs else plan.run(inputs, None)
            else:
                options.update(kernel=self.name, registry=self.registry)
                returned = execute(case.op, *inputs, **options, **case.attributes)
        return [_as_array(result) for result in as_tuple(returned)]

    def _plan(self, case: Case, inputs: Sequence[Array]) -> CallPlan:
        """As a Session makes it. With no array to show the device, `execute` would use the CPU."""
        specs = list(map(spec_of, case.slots, inputs))
        call = resolve(case.op, specs, bind_attributes(case.op, case.attributes))
        return make_plan(call, self.device, self.registry, self.name)


def _as_array(result: Any) -> Any:
    array = np.asarray(result) if isinstance(result, np.generic) else view_of("result", result)
    return result if array is None else array


def chosen_devices(names: Sequence[str] | None, *, for_callable: bool) -> list[Device]:
    """By default kernels are tested wherever they can run, and a callable on NumPy arrays."""
    if names is None:
        names = ["cpu"] if for_callable or not _has_gpu() else ["cpu", "cuda"]
    for name in names:
        if name not in ("cpu", "cuda"):
            raise Mismatch("devices", "'cpu' or 'cuda'", repr(name))
    return [
        Device(name, require_cupy().cuda.runtime.getDevice() if name == "cuda" else 0)
        for name in dict.fromkeys(names)
    ]


def _has_gpu() -> bool:
    try:
        require_cupy()
    except OpError:
        return False
    return True


def kernel_subjects(op: OpDef, devices: Sequence[Device], registry: Registry) -> list[Subject]:
    return [
        Subject(each.name, device, registry, is_own=each in kernels_of(op, device.kind, BUILTINS))
        for device in devices
        for each in kernels_of(op, device.kind, registry)
    ]


def subjects_of(
    op: OpDef, function: Callable[..., Any] | None, devices: Sequence[Device], registry: Registry
) -> list[Subject]:
    """The function on each device, or without one the op's kernels."""
    if function is None:
        return kernel_subjects(op, devices, registry)
    if not callable(function):
        raise Mismatch("implementation", "a callable", type(function).__name__)
    name = str(getattr(function, "__name__", type(function).__name__))
    return [Subject(name, device, registry, function) for device in devices]
