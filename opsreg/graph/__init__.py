"""Graphs of registry ops: build them, differentiate them and run them."""

import importlib
from typing import TYPE_CHECKING, Any

from opsreg.graph.ir import Graph, Node
from opsreg.graph.runtime.session import Session
from opsreg.graph.value import Value

if TYPE_CHECKING:
    from opsreg.graph.autodiff.backward import gradients
    from opsreg.graph.builder import Builder

__all__ = ["Builder", "Graph", "Node", "Session", "Value", "gradients"]


def __getattr__(name: str) -> Any:
    """A program that only runs a model need not import what builds and differentiates graphs."""
    if module := {"Builder": "builder", "gradients": "autodiff.backward"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
