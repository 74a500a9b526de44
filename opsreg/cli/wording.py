"""A declaration in words and rows, for `opsreg describe` and the op reference alike."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import EVERY_DTYPE, FLOATS, INTEGERS, NARROW_FLOATS, NARROW_INTEGERS, DTypes
from opsreg.core.opdef import Input, OpDef, Output
from opsreg.core.other_names import lead
from opsreg.core.registry import BUILTINS, all_ops
from opsreg.dask.blocks import is_blockwise
from opsreg.declaring.dtype_rules import ANY_FLOAT, FLOAT_INPUTS
from opsreg.declaring.examples import shown_patterns
from opsreg.declaring.shapes import names_of

DTYPE_GROUPS = {
    "any": EVERY_DTYPE,
    "floats": FLOATS,
    "integers": INTEGERS,
    "narrow floats": NARROW_FLOATS,
    "narrow integers": NARROW_INTEGERS,
}
ARGUMENT_COLUMNS = ("Argument", "Role", "Type", "Default", "Notes")


def one_line(text: str) -> str:
    return " ".join(text.split())


def summary(op: OpDef) -> str:
    return one_line(op.doc.partition("\n\n")[0])


def signature(op: OpDef) -> str:
    """Such as `layer_norm(x, gain, [bias], axes=(-1,)) -> y`."""
    attributes = [f"{a.name}={'...' if a.required else _value(a.default)}" for a in op.attributes]
    arguments = ", ".join([*map(_placeholder, op.inputs), *attributes])
    return f"{op.name}({arguments}) -> {', '.join(map(_placeholder, op.outputs))}"


def _placeholder(part: Input | Output) -> str:
    name = f"*{part.name}" if part.variadic else part.name
    return f"[{name}]" if part.optional else name


def _value(value: object) -> str:
    return repr(value.name if isinstance(value, np.dtype) else value)


def facts(op: OpDef) -> list[str]:
    """Sentences for what is neither an argument nor a constraint."""
    return _present(
        op.synonyms and f"Also called {', '.join(op.synonyms)}.",
        (operators := onnx_names(op)) and f"In ONNX: {', '.join(operators)}.",
        op.cpu_only and "Runs on the CPU only.",
        is_blockwise(op) and not op.gradient_of and "Runs on Dask arrays.",
        op.random and "Two identical calls may give different results.",
    )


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

    known = [op.name for op in all_ops(BUILTINS)]
    found: dict[str, tuple[str, ...]] = {}
    for schema in sorted(get_all_schemas(), key=lambda schema: schema.name):
        if converter_for(schema.domain, schema.name, schema.since_version):
            for name in lead(schema.name, known).ops:
                found[name] = (*found.get(name, ()), schema.name)
    return found


def argument_rows(op: OpDef) -> list[tuple[str, ...]]:
    """One row of `ARGUMENT_COLUMNS` for each input, attribute and output."""
    return [
        *(_array_row(op, part, "host input" if part.host else "input") for part in op.inputs),
        *map(_attribute_row, op.attributes),
        *(_array_row(op, part, "output", part.overwrites) for part in op.outputs),
    ]


def _array_row(
    op: OpDef, part: Input | Output, role: str, overwrites: Sequence[str] = ()
) -> tuple[str, ...]:
    names = dict.fromkeys(name for _, of in shown_patterns(op) for name in names_of(part.name, of))
    notes = _present(
        *(f"{name}: " * (name != part.name) + _shape_words(op, name) for name in names),
        part.name in op.dtype_of and _dtype_rule_words(op, part.name),
        one_line(part.doc),
        part.optional and "Optional.",
        part.variadic and "Several arrays.",
        overwrites and f"In place over {' or '.join(overwrites)}.",
    )
    return part.name, role, _dtype_words(part.dtypes), "", " ".join(notes)


def _shape_words(op: OpDef, name: str) -> str:
    """Such as "Shape `(n, c)` if channels_last=True; `(c, n)` if channels_last=False."."""
    shown = [(when, of[name]) for when, of in shown_patterns(op) if name in of]
    clauses = []
    for patterns in dict.fromkeys(patterns for _, patterns in shown):
        first, *others = (when for when, each in shown if each == patterns)
        deciding = [
            f"{key}={_value(value)}"
            for key, value in first.items()
            if all(when[key] == value for when in others)
        ]
        condition = f" if {', '.join(deciding)}" if deciding else ""
        clauses.append(" or ".join(f"`{pattern}`" for pattern in patterns) + condition)
    return f"Shape {'; '.join(clauses)}."


def _dtype_rule_words(op: OpDef, name: str) -> str:
    words = op.dtype_of[name]
    if words == (name,):
        return "All of one dtype."
    attributes = [each.name for each in op.attributes if each.name in words]
    others = [word for word in words if word not in (*attributes, ANY_FLOAT)]
    spelt = {name: f"that of {name}" for name in op.argument_names}
    spelt[FLOAT_INPUTS] = "what the float inputs promote to"
    sources = [spelt.get(word, word) for word in others]
    clauses = _present(
        *(f"the attribute {each}" for each in attributes),
        " promoted with ".join(sources) + " if a float" * (ANY_FLOAT in words and bool(sources)),
        ANY_FLOAT in words and "float32",
    )
    return f"Its dtype is {', or else '.join(clauses)}."


def _attribute_row(attribute: Attribute) -> tuple[str, ...]:
    position = attribute.position
    notes = _present(
        one_line(attribute.doc),
        attribute.choices and f"One of {', '.join(map(_value, attribute.choices))}.",
        attribute.range and f"In `{attribute.range}`.",
        position and f"Also {position[0]}_args[{position[1:]}].",
    )
    default = "required" if attribute.required else _value(attribute.default)
    return attribute.name, "attribute", attribute.kind, default, " ".join(notes)


def _dtype_words(dtypes: DTypes) -> str:
    groups, rest = [], list(dtypes.names)
    for word, group in DTYPE_GROUPS.items():
        if set(group.names) <= set(rest):
            groups.append(word)
            rest = [name for name in rest if name not in group]
    return ", ".join(groups + rest)


def _present(*sentences: object) -> list[str]:
    return [str(sentence) for sentence in sentences if sentence]
