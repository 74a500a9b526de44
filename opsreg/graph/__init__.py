"""Graphs of registry ops: build them, differentiate them and run them."""

from opsreg.graph.ir import Graph, Node
from opsreg.graph.session import Session

__all__ = ["Graph", "Node", "Session"]
