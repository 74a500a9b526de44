"""Finds what is wrong with any implementation of an op, from the op's declaration alone."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opsreg.conformance.api import Failure, Report, Result, check, replay
    from opsreg.conformance.divergence import diff

__all__ = ["Failure", "Report", "Result", "check", "diff", "replay"]


def __getattr__(name: str) -> Any:
    """Every pytest run imports this package for its plugin, so the kit loads on first use."""
    if name in __all__:
        module = "divergence" if name == "diff" else "api"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
