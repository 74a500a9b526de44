"""Declarable tensor ops: declare an op once, run it by name on NumPy or CuPy arrays."""

import importlib
from typing import TYPE_CHECKING, Any

from opsreg import catalogue as _catalogue  # noqa: F401  (it tells the registry of the built-in ops)
from opsreg import formula, ops
from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.opdef import Input, OpDef, Output, Sample
from opsreg.core.registry import Registry
from opsreg.core.spec import TensorSpec
from opsreg.core.threads import get_num_threads, set_num_threads
from opsreg.dispatch.api import (
    declare,
    define,
    elementwise,
    get_op,
    infer,
    list_ops,
    register_kernel,
)
from opsreg.dispatch.execution import execute

if TYPE_CHECKING:
    from opsreg.graph import Session
    from opsreg.graph.scanning import scan

__version__ = "0.1.0"

__all__ = [
    "Attribute",
    "Input",
    "Mismatch",
    "OpDef",
    "OpError",
    "Output",
    "Registry",
    "Sample",
    "Session",
    "TensorSpec",
    "declare",
    "define",
    "elementwise",
    "execute",
    "formula",
    "get_num_threads",
    "get_op",
    "infer",
    "list_ops",
    "ops",
    "register_kernel",
    "scan",
    "set_num_threads",
]

_SUBPACKAGES = ("conformance", "dask", "graph", "nd4j", "nn", "onnx", "torch")


def __getattr__(name: str) -> Any:
    """Subpackages load on first use, which keeps `import opsreg` quick."""
    if name in _SUBPACKAGES:
        return importlib.import_module(f"opsreg.{name}")
    if name == "Session":
        return importlib.import_module("opsreg.graph").Session
    if name == "scan":
        return importlib.import_module("opsreg.graph.scanning").scan
    raise AttributeError(f"module 'opsreg' has no attribute {name!r}")
