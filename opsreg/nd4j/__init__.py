"""libnd4j's ops by its own names and argument lists, in a registry on top of the global one.

    y = opsreg.nd4j.execute("maxpool2d", x, i_args=[2, 2, 2, 2, 0, 0, 1, 1, 0])

`registry` is that registry, for `opsreg.infer`, a graph's builder or the conformance kit.
"""

from typing import TYPE_CHECKING, Any

from opsreg.core.opdef import OpDef
from opsreg.core.registry import Registry, all_ops
from opsreg.dispatch import execution
from opsreg.nd4j import calls, loading

if TYPE_CHECKING:
    registry: Registry

__all__ = ["execute", "get_op", "list_ops", "registry"]


def execute(op: str | OpDef, /, *inputs: Any, **arguments: Any) -> Any:
    """Run a call in libnd4j's form, with `i_args`, `t_args`, `b_args` and `d_args`.

    As there, surplus inputs and arguments are ignored, and indices may be floats.
    Attributes by name, `out` and `kernel` are as for `opsreg.execute`.
    """
    op = loading.find(op)
    arrays, keywords = calls.adapted(op, inputs, arguments)
    return execution.execute(op, *arrays, **keywords)


def get_op(name: str) -> OpDef:
    """The declaration that `execute` runs for this name or synonym."""
    return loading.find(name)


def list_ops() -> list[OpDef]:
    """libnd4j's ops, and the global ones that they do not shadow, in order of name."""
    return all_ops(loading.whole_registry())


def __getattr__(name: str) -> Any:
    if name == "registry":
        return loading.whole_registry()
    raise AttributeError(f"module 'opsreg.nd4j' has no attribute {name!r}")
