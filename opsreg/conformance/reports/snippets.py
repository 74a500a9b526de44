"""Writes the code that reproduces a failure. Any text of a user's goes in as a literal."""

import base64
import keyword
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg.conformance.cases.case import Case, identical
from opsreg.conformance.subjects import Subject
from opsreg.core.dtypes import FLOATS, NARROW_FLOATS, NARROW_INTEGERS, Array
from opsreg.core.registry import GLOBAL

MOST_LISTED = 64
PERIOD = 7


def snippet(case: Case, subject: Subject, reference: Callable[..., Any] | None = None) -> str:
    lines = ["import numpy as np", "from opsreg.conformance import replay"]
    if any(x.dtype.type.__module__ == "ml_dtypes" for x in case.arrays):
        lines.insert(0, "import ml_dtypes")
    options = []
    if subject.function is None:
        options.append(f"kernel={subject.name!r}")
    else:
        lines.append(_import_of(subject.function, "implementation"))
        options.append("implementation=implementation")
    if reference is not None:
        lines.append(_import_of(reference, "reference"))
        options.append("reference=reference")
    if any(layout != "C" for layout in case.layouts):
        options.append(f"layouts={list(case.layouts)!r}")
    if subject.device.kind != "cpu":
        options.append(f"device={subject.device.kind!r}")
    if subject.registry is not GLOBAL:
        lines.append("# `registry` is the registry that was checked")
        options.append("registry=registry")
    lines += ["", "inputs = [", *(f"    {_array(x)}," for x in case.inputs), "]"]
    attributes = ", ".join(f"{name!r}: {_literal(x)}" for name, x in case.attributes.items())
    lines.append(f"replay({case.op.name!r}, inputs, {{{attributes}}}, {', '.join(options)})")
    return "\n".join(lines)


def _import_of(function: Callable[..., Any], role: str) -> str:
    if (kind := type(function)).__module__.startswith("opsreg.conformance.peers."):
        return f"from {kind.__module__} import {kind.__name__}\n{role} = {function!r}"
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    words = f"{module}.{name}".split(".")
    is_code = all(word.isidentifier() and not keyword.iskeyword(word) for word in words)
    if is_code and getattr(sys.modules.get(module or ""), name, None) is function:
        return f"from {module} import {name} as {role}"
    return f"# `{role}` is the function that was given to `check`"


def _array(x: Array) -> str:
    if x is None:
        return "None"
    dtype = repr(x.dtype.name)
    if x.size == 0:
        return f"np.empty({x.shape}, {dtype})"
    if x.size <= MOST_LISTED or x.dtype.hasobject:
        return f"np.array({_elements(x)}, {dtype})"
    period = x.ravel()[:PERIOD]
    if identical(np.resize(period, x.shape), x):
        return f"np.resize(np.array({_elements(period)}, {dtype}), {x.shape})"
    encoded = base64.b64encode(x.tobytes()).decode()
    return f"np.frombuffer(__import__('base64').b64decode({encoded!r}), {dtype}).reshape({x.shape})"


def _elements(x: Array) -> str:
    if x.dtype in (np.float16, np.float32):  # the shortest digits that give the same number
        x = x.astype(str).astype(float)
    elif x.dtype in FLOATS + NARROW_FLOATS:
        x = x.astype(float)
    elif x.dtype in NARROW_INTEGERS:
        x = x.astype(int)
    return _literal(x.tolist())


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", "np.inf").replace("nan", "np.nan")
    return repr(value.name if isinstance(value, np.dtype) else value)
