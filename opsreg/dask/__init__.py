"""Ops on Dask arrays, and Sessions on a cluster."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opsreg.dask.cluster import ClusterSession

__all__ = ["ClusterSession"]


def __getattr__(name: str) -> Any:
    """Lazy arrays work without `distributed`, so only a cluster imports it."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.cluster"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
