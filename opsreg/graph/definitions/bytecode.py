"""Finds in a function's code what tracing it cannot show."""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from opsreg.declaring.snapshot import cell_holds, globals_in, nested_code

_TELLING_NAMES = {
    *("random", "default_rng", "RandomState", "rand", "randn", "randint", "integers", "gauss"),
    *("normal", "standard_normal", "uniform", "binomial", "choice", "permutation"),
}


def functions_of(function: Any) -> Iterator[FunctionType]:
    """It, and the functions which it encloses or uses from its own module."""
    pending, seen = [function], set()
    while pending:
        each = pending.pop()
        if not isinstance(each, FunctionType) or each in seen:
            continue
        seen.add(each)
        yield each
        names = (name for code in nested_code(each.__code__) for name in code.co_names)
        used = map(each.__globals__.get, names)
        pending += [x for x in used if getattr(x, "__module__", None) == each.__module__]
        pending += [x.cell_contents for x in each.__closure__ or () if cell_holds(x, FunctionType)]


def code_of(function: Any) -> Iterator[CodeType]:
    return (code for each in functions_of(function) for code in nested_code(each.__code__))


def only_called(function: FunctionType) -> set[str]:
    """The globals that it calls, and has no other use for, as it would in `isinstance(x, int)`."""
    steps = (x for code in nested_code(function.__code__) for x in dis.get_instructions(code))
    loads = {(x.argval, bool((x.arg or 0) & 1)) for x in steps if x.opname == "LOAD_GLOBAL"}
    return {name for name, is_call in loads if is_call and (name, False) not in loads}


def asks_for_types(function: Any) -> bool:
    """`type(size) is int` is the one test that a symbol fails."""
    return any("type" in globals_in(x) for x in code_of(function) if "type" in x.co_names)


def catches_errors(function: Any) -> bool:
    codes = (code for code in code_of(function) if code.co_exceptiontable)
    return any(x.opname == "CHECK_EXC_MATCH" for code in codes for x in dis.get_instructions(code))


def mentions_a_generator(function: Any) -> bool:
    """Whether it may draw from NumPy's or Python's, which only a second trace would show."""
    return any(_TELLING_NAMES.intersection(code.co_names) for code in code_of(function))
