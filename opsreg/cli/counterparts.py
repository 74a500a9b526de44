"""ONNX's names for an op."""

from functools import cache

import opsreg
from opsreg.core.opdef import OpDef
from opsreg.core.other_names import lead
from opsreg.core.registry import BUILTINS


def onnx_names(op: OpDef) -> tuple[str, ...]:
    """The operators that it is exported as, or else those of its name that are loaded as it."""
    from opsreg.onnx.exporting import onnx_operators  # slow to import, and `list` needs none

    if op.home is not BUILTINS:
        return ()
    return onnx_operators(op) or _namesakes().get(op.name, ())


@cache
def _namesakes() -> dict[str, tuple[str, ...]]:
    from onnx.defs import get_all_schemas

    from opsreg.onnx.converters import converter_for

    known = [op.name for op in opsreg.list_ops(registry=BUILTINS)]
    found: dict[str, tuple[str, ...]] = {}
    for schema in sorted(get_all_schemas(), key=lambda schema: schema.name):
        if converter_for(schema.domain, schema.name, schema.since_version):
            for name in lead(schema.name, known).ops:
                found[name] = (*found.get(name, ()), schema.name)
    return found
