"""Finds what is wrong with any implementation of an op, from the op's declaration alone."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opsreg.conformance.api import Failure, Report, Result, check, replay
    from opsreg.conformance.divergence.api import diff
    from opsreg.conformance.examples import Example, iter_cases

__all__ = ["Example", "Failure", "Report", "Result", "check", "diff", "iter_cases", "replay"]

_MODULES = {"diff": "divergence.api", "Example": "examples", "iter_cases": "examples"}


def __getattr__(name: str) -> Any:
    """Every pytest run imports this package for its plugin, so the kit loads on first use."""
    if name in __all__:
        module = _MODULES.get(name, "api")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
