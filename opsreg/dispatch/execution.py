"""`execute`, and the cache that lets a repeated call skip its checks."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from numpy import generic, ndarray

from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import CPU
from opsreg.core.opdef import OpDef, draw_recorder, function_of, symbolic_among
from opsreg.core.registry import BUILTINS, GLOBAL, Registry, as_registry, lookup
from opsreg.core.services import service
from opsreg.core.spec import shared_spec
from opsreg.dispatch.arrays import as_arrays, is_cupy, is_dask, spec_of
from opsreg.dispatch.binding import bind, bind_attributes
from opsreg.dispatch.outputs import run_into
from opsreg.dispatch.passing_sizes import run_unplanned
from opsreg.dispatch.plan import make_plan
from opsreg.dispatch.validation import resolve

_SCALARS = (float, generic)


def execute(  # noqa: C901  (the cached path is kept free of function calls)
    op: str | OpDef,
    /,
    *inputs: Any,
    out: Any = None,
    kernel: str | None = None,
    registry: Registry | None = None,
    **attributes: Any,
) -> Any:
    """Check a call, then run it on the device of its arrays.

    Attributes go by name, or by position in `i_args`, `t_args` and `b_args` as in libnd4j.
    Returns an array, or a tuple for several outputs. `out` is an array, or one for each output,
    to write into; it may be an input. `kernel` forces the kernel of that name.
    Dask arrays give lazy Dask arrays.
    """
    if registry is None and type(op) is OpDef and op.home is not BUILTINS:
        registry = op.home  # in the global cache, a plan would outlive the op's own scope
    plans = (GLOBAL if registry is None else as_registry(registry))._plans.entries
    # The key is built in line: on a small array, each function call here would be felt.
    key: Any = (op, kernel)
    try:
        for array in inputs:
            if type(array) is ndarray:
                key += (array.shape, array.dtype)
            elif is_cupy(array):
                key += (array.shape, array.dtype, array.data.device_id)
            else:
                key += (type(array),)
        for name, value in attributes.items():
            # Types are part of the key, because 1 == 1.0 == True and only one of them is valid.
            # Text tells -0.0 from 0.0, and in a list it tells the types too.
            kind = type(value)
            if kind is tuple or kind is list:
                key += (name, tuple(value), repr(value))
            elif isinstance(value, _SCALARS) and not value:
                key += (name, repr(value), kind)
            else:
                key += (name, value, kind)
        plan, absent = plans[key]
    except (KeyError, TypeError, OpError):  # the last from comparing symbolic values
        plan = None  # made below, or every error's traceback would begin with this KeyError
    if plan is None or draw_recorder.get():
        arguments = (*inputs, *attributes.values())
        options = {name: x for name, x in [("out", out), ("kernel", kernel)] if x is not None}
        if (symbolic := symbolic_among(arguments)) is not None:
            op = op if registry is None else lookup(registry, op)
            return symbolic.record(op, inputs, attributes | options)
        record = draw_recorder.get()
        if record and (drawn := record(op, inputs, attributes | options, registry)) is not None:
            return drawn
        if any(map(is_dask, arguments)):
            execute_chunked = service("execute_chunked")
            return execute_chunked(op, inputs, attributes, out, kernel, registry or GLOBAL)
        return _first_call(registry or GLOBAL, op, inputs, attributes, out, kernel, key)
    for position in absent:
        inputs = (*inputs[:position], None, *inputs[position:])
    if out is not None:
        return run_into(plan, inputs, out)
    results = plan.run(inputs, None)
    return results[0] if plan.returns_one else results


def execute_arranged(
    op: OpDef, arrays: Sequence[Any], keywords: Mapping[str, Any], registry: Registry
) -> tuple[Array, ...]:
    """The results for arranged NumPy arrays in native order, of which none is a host input."""
    plans, attributes = registry._plans, bind_attributes(op, keywords)
    forms = [x if x is None else (x.shape, x.dtype) for x in arrays]
    if (plan := plans.entries.get(key := (op, ExactKey(attributes.values()), *forms))) is None:
        specs = [form and shared_spec(*form) for form in forms]
        if results := run_unplanned(op, arrays, specs, attributes, registry, key):
            return results
        plan = make_plan(resolve(op, specs, attributes), CPU, registry)
        plans.add({key: plan}, op, function_of(op))
    return plan.run(arrays, None)


def _first_call(
    registry: Registry,
    name: str | OpDef,
    inputs: Sequence[Any],
    keywords: dict[str, Any],
    out: Any,
    kernel: str | None,
    key: Any,
) -> Any:
    """A call that `execute` did not find under `key`."""
    plans = registry._plans  # first, so that the plan of an op replaced meanwhile is not kept
    op = lookup(registry, name)
    if not isinstance(kernel, str | None):
        raise Mismatch("kernel", "a name", type(kernel).__name__).within(op.name, "kernel")
    arranged, attributes = bind(op, inputs, keywords)
    arrays, device = as_arrays(op, arranged)
    specs = tuple(map(spec_of, op.input_slots(len(arrays)), arrays))
    absent = [] if len(inputs) == len(arrays) else [i for i, a in enumerate(arrays) if a is None]
    used = [array for array in arrays if array is not None] if absent else arrays
    # `key` describes the call only if every input is used as it came, and its data decides nothing.
    is_as_given = len(used) == len(inputs) and all(map(operator.is_, used, inputs))
    is_keyed = False
    with contextlib.suppress(TypeError):  # an attribute was given in a form that has no hash
        hash(key)
        is_keyed = is_as_given and all(x.value is None for x in specs if x)
    if not is_keyed:
        key = (op, kernel, device, specs, ExactKey(attributes.values()))
    is_plain = is_keyed and out is None and kernel is None and device is CPU
    if is_plain and (results := run_unplanned(op, arrays, specs, attributes, registry, key)):
        return op.returned(results)
    if (entry := plans.entries.get(key)) is None:
        entry = make_plan(resolve(op, specs, attributes), device, registry, kernel), absent
        plans.add({key: entry}, op, function_of(op))
    plan = entry[0]
    return op.returned(plan.run(arrays, None)) if out is None else run_into(plan, arrays, out)
