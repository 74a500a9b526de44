"""Opens definitions up, so that their steps can fuse with each other and with their neighbours."""

from functools import lru_cache, partial
from typing import Any

import attrs

from opsreg.core.errors import OpError, Undecided
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, has_added_kernels
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.validation import resolve
from opsreg.graph.definitions.tracing import traced
from opsreg.graph.draft import Draft, Inline
from opsreg.graph.ir import ABSENT, Graph, Node
from opsreg.graph.passes.equivalents import equivalent
from opsreg.graph.runtime.context import Runtime

_ODD_SIZES = (1009, 1013, 1019, 1021, 1031)


def inliner(runtime: Runtime) -> Inline | None:
    """Unfused, a definition's steps would be slower than its own kernel, and round differently."""
    if "fuse_formulas" not in runtime.passes:
        return None
    return partial(_graph_of, "fold_constants" in runtime.passes)


def _graph_of(folds: bool, node: Node, draft: Draft) -> Graph | None:
    if not isinstance(node.op, OpDef):
        return None
    op = (equivalent(node, draft) if folds else None) or node.op
    if op.definition is None or has_added_kernels(draft.registry or GLOBAL, node.op):
        return None
    specs: list[Any] = []
    for part, name in zip(op.input_slots(len(node.inputs)), node.inputs, strict=True):
        spec: Any = None if name == ABSENT else draft.specs[name]
        specs.append(
            attrs.evolve(spec, value=draft.constants.get(name)) if spec and part.host else spec
        )
    try:
        if _checks_are_done(op, tuple(specs), tuple(node.attributes.items())):
            return traced(op, specs, node.attributes)
    except Undecided:
        pass  # it is traced when it runs, on the actual sizes
    return None


@lru_cache(maxsize=1024)
def _checks_are_done(
    op: OpDef, specs: tuple[TensorSpec | None, ...], attributes: tuple[tuple[str, Any], ...]
) -> bool:
    """Whether its constraints, which its steps will not repeat, ignore the unknown sizes."""
    if not op.constraints or all(isinstance(dim, int) for x in specs if x for dim in x.shape):
        return True
    try:
        for sizes in ((1,), _ODD_SIZES):
            resolve(op, [x and _filled(x, sizes) for x in specs], dict(attributes))
    except OpError:
        return False
    return True


def _filled(spec: TensorSpec, sizes: tuple[int, ...]) -> TensorSpec:
    dims = enumerate(spec.shape, -spec.rank)
    shape = [dim if isinstance(dim, int) else sizes[axis % len(sizes)] for axis, dim in dims]
    return attrs.evolve(spec, shape=shape)
