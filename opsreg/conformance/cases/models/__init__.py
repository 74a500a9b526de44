"""The shapes and attributes that real models give opsreg's own ops, a little scaled down."""

from opsreg.conformance.cases.case import is_builtin
from opsreg.conformance.cases.models import dense, indexing, sequences, windows
from opsreg.core.opdef import OpDef, Sample

_MAKERS = {**dense.CALLS, **indexing.CALLS, **sequences.CALLS, **windows.CALLS}


def calls_in_models(op: OpDef) -> list[Sample]:
    return list(_MAKERS[op.name]()) if is_builtin(op) and op.name in _MAKERS else []
