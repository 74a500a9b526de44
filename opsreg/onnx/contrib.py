"""Signatures for ONNX Runtime's own operators, of which onnx has no schemas.

    @contrib("QuickGelu", "X", alpha=1.702)
    def quick_gelu(node: OnnxNode) -> Value: ...

An input that ends in ? is optional, in * variadic, and in ! not implemented. An attribute is given
by its default, by its type if it is required, or by `Only` if just one value is implemented.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.onnx.converters import C, OnnxNode, converts


class Only(NamedTuple):
    value: Any


def contrib(
    op_type: str, inputs: str, /, domain: str = "com.microsoft", **attributes: Any
) -> Callable[[C], C]:
    """Like `converts`. The converter gets a node that is checked, and complete with defaults."""

    def register(converter: C) -> C:
        @converts(op_type, domain=domain, until=1 if domain else 2**31)
        def convert(node: OnnxNode) -> Any:
            arranged, complete = _inputs(node, inputs.split()), _attributes(node, attributes)
            return converter(attrs.evolve(node, inputs=arranged, attributes=complete))

        return converter

    return register


def not_implemented(node: OnnxNode, what: str) -> OpError:
    return OpError(f"{node.op_type}: {what} is not supported", constraint="operator")


def _inputs(node: OnnxNode, names: Sequence[str]) -> tuple[Any, ...]:
    if len(node.inputs) > len(names) and not names[-1].endswith("*"):
        mismatch = Mismatch("inputs", f"at most {len(names)}", len(node.inputs))
        raise mismatch.within(node.op_type, "input_count")
    padded = (*node.inputs, *[None] * (len(names) - len(node.inputs)))
    for name, value in zip(names, padded, strict=False):
        if value is None and name[-1] not in "?!":
            raise Mismatch(name.rstrip("*"), "a value", "none").within(node.op_type, "input")
        if value is not None and name.endswith("!"):
            raise not_implemented(node, f"the input {name[:-1]!r}")
    return padded


def _attributes(node: OnnxNode, declared: Mapping[str, Any]) -> dict[str, Any]:
    for name in node.attributes.keys() - declared.keys():
        raise OpError(f"{node.op_type}: unknown attribute {name!r}.{suggestion(name, declared)}")
    values = {}
    for name, stated in declared.items():
        default = stated.value if isinstance(stated, Only) else stated
        values[name] = value = node.get(name, default)
        if isinstance(value, type):
            raise OpError(f"{node.op_type}: the attribute {name!r} is required")
        kind = default if isinstance(default, type) else type(default)
        if type(value) is not kind:
            mismatch = Mismatch(name, kind.__name__, type(value).__name__)
            raise mismatch.within(node.op_type, "attribute")
        if isinstance(stated, Only) and value != default:
            raise not_implemented(node, f"{name}={value!r}")
    return values
