"""The registry of libnd4j's ops. An area is imported when one of its names is asked for."""

import importlib
import pkgutil
import re
from functools import cache

from opsreg.core.opdef import OpDef
from opsreg.core.registry import Registry, lookup
from opsreg.nd4j import forms
from opsreg.nd4j.index import NAMES

REGISTRY = Registry()
_AREA_OF = {name: area for area, names in NAMES.items() for name in names.split()}
_MISLEADING = ("amax", "amin", "remainder", "round", "std", "var")
"""NumPy has these names for other functions, so they need `opsreg.nd4j` to be asked by name."""


@cache
def _load(area: str | None) -> None:
    if area is not None:
        importlib.import_module(f"{forms.__name__}.{area}")


def _area_of(name: str) -> str | None:
    return _AREA_OF.get(name) or _AREA_OF.get(forward_name(name))


def forward_name(name: str) -> str:
    """The index leaves out a gradient that is named after an op in it."""
    return re.sub("_(bp|vjp|grad)$", "", name)


def whole_registry() -> Registry:
    for area in pkgutil.iter_modules(forms.__path__):
        _load(area.name)
    return REGISTRY


def find(name: str | OpDef) -> OpDef:
    if isinstance(name, str) and (area := _area_of(name)):
        _load(area)
    elif isinstance(name, str):
        # A global synonym or gradient goes the way of its op, which may be about to be shadowed.
        op = lookup(REGISTRY, name)
        _load(_AREA_OF.get(op.gradient_of or op.name))
    return lookup(REGISTRY, name)


def only_in_libnd4j(name: str) -> OpDef | None:
    """The op for a name that another registry lacks, if libnd4j has one."""
    if name in _MISLEADING:
        return None
    _load(_area_of(name))
    return REGISTRY._ops.get(name)
