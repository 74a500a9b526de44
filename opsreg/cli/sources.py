"""An op's formula or definition, as the Python that it was written in."""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from opsreg.core.opdef import OpDef

KINDS_OF_SOURCE = ("formula", "definition")


class Source(NamedTuple):
    kind: str
    text: str


def source_of(op: OpDef) -> Source | None:
    """The op's function, and what it uses of its module. A gradient op and a primitive have none.

    Nor has an op whose source is lost, such as one that was declared at the prompt.
    """
    for kind in KINDS_OF_SOURCE:
        function = getattr(getattr(op, kind), "function", None)
        if function is not None and op.gradient_of is None:
            text = "\n\n".join(_pieces(inspect.unwrap(function), set()))
            return Source(kind, text) if text else None
    return None


def _pieces(function: Any, seen: set[str], binding: str = "") -> Iterator[str]:
    if (found := _located(function)) is None:
        return
    node, source = found
    text = _text(node, source)
    yield binding + text if isinstance(node, ast.Lambda) else text
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    body = node.body if isinstance(node, ast.FunctionDef) else [node.body]
    names = (each.id for part in body for each in ast.walk(part) if isinstance(each, ast.Name))
    for name in names:
        if name in seen or name in function.__code__.co_varnames or name not in scope:
            continue
        seen.add(name)
        value = scope[name]
        if isinstance(value, int | float | str):
            yield f"{name} = {value!r}"
        elif isinstance(value, FunctionType) and value.__module__ == function.__module__:
            yield from _pieces(value, seen, f"{name} = ")


def _located(function: Any) -> tuple[ast.FunctionDef | ast.Lambda, str] | None:
    """Its node in the tree of its file, and that file's text."""
    if not isinstance(function, FunctionType):
        return None
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename))
    on_its_line = _functions(source).get(code.co_firstlineno, [])
    nodes = [node for node in on_its_line if getattr(node, "name", "<lambda>") == code.co_name]
    # Two lambdas on one line cannot be told apart.
    return (nodes[0], source) if len(nodes) == 1 else None


@lru_cache(maxsize=64)
def _functions(source: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    """By first line, which is that of the first decorator."""
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has changed since it was run
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _text(node: ast.FunctionDef | ast.Lambda, source: str) -> str:
    """Without its decorators, or the docstring that is shown anyway."""
    if isinstance(node, ast.Lambda):
        return ast.get_source_segment(source, node) or ""
    numbers = range(node.lineno, (node.end_lineno or node.lineno) + 1)
    first = node.body[0]
    has_docstring = ast.get_docstring(node) is not None and first.lineno > node.lineno
    docstring = range(first.lineno, (first.end_lineno or 0) + 1) if has_docstring else ()
    lines = source.split("\n")
    return textwrap.dedent("\n".join(lines[n - 1] for n in numbers if n not in docstring))
