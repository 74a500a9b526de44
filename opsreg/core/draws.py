"""Keys, which make a random op's draw repeatable.

`keyed(op)` takes a key before the op's own inputs, and is a pure function of them. So a backward
pass that has the key sees the forward draw, and calls with different keys cannot be merged.
"""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.opdef import Input, OpDef, Rule
from opsreg.core.registry import BUILTINS

T = TypeVar("T")

KEY = Input("_key", "int64", "One number, which decides all that the call draws.")
KEY_COUNT = 2**63 - 1
PLACE = Attribute("_place", "ints", (), "Which call of a definition it is, at each level.")

_current = threading.local()  # built-in kernels run without the caller's context variables


def generator() -> "np.random.Generator":  # in quotes, or each start would import it
    """What a kernel draws from when it has no seed."""
    return getattr(_current, "generator", None) or np.random.default_rng()


def fresh_key() -> np.uint64:
    """What decides a kernel's draws by position, when it has no seed."""
    source = getattr(_current, "generator", None)
    return np.uint64(int.from_bytes(os.urandom(8) if source is None else source.bytes(8)))


def drawing_from(source: "np.random.Generator", run: Callable[[], T]) -> T:
    outer = getattr(_current, "generator", None)
    try:
        _current.generator = source
        return run()
    finally:
        _current.generator = outer


def is_users(op: OpDef) -> bool:
    return op.home is not BUILTINS and op.family != "nd4j"


def may_draw(op: object) -> bool:
    """A user's definition may draw in only some calls, which its declaration cannot show."""
    return isinstance(op, OpDef) and (op.random or (op.runs_as_definition and is_users(op)))


def is_seeded(op: OpDef, attributes: Mapping[str, Any]) -> bool:
    seed = attributes.get("seed")
    return bool(seed) if op.family == "nd4j" else seed is not None


def obeys_keys(op: OpDef) -> bool:
    """A user's kernel has its own generator, which a key reaches only as the attribute `seed`."""
    has_seed = any((each.name, each.kind) == ("seed", "int") for each in op.attributes)
    return op.runs_as_definition or has_seed or not is_users(op)


def keyed(op: OpDef) -> OpDef:
    """The op with a key as its first input. Its gradient ops take the same key."""
    if keyed not in op.memo:
        family = {each.name: _with_key(each) for each in (op, *op.declared_with.values())}
        for each in family.values():
            assert each.unkeyed is not None
            each.declared_with.update(family)
            each.unkeyed.memo.setdefault(keyed, each)
    return cast(OpDef, op.memo[keyed])


def _with_key(op: OpDef) -> OpDef:
    def without_key(rule: Rule) -> Rule:
        return attrs.evolve(rule, needs=tuple(op.argument_names)) if rule.needs is None else rule

    return attrs.evolve(
        op,
        inputs=(KEY, *op.inputs),
        attributes=(*op.attributes, PLACE),
        infer=without_key(op.infer),
        constraints=tuple(attrs.evolve(c, check=without_key(c.check)) for c in op.constraints),
        random=op.random and not obeys_keys(op),
        unkeyed=op,
        declared_with={},
    )


def without_place(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name != PLACE.name}
