"""Rewrites schemas/, docs/ops/, the stub and the index of names: `python -m scripts.generate`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from opsreg.cli.catalogue import JSON_SCHEMA, document, in_family, to_json
from opsreg.cli.sources import source_of
from opsreg.cli.wording import (
    ARGUMENT_COLUMNS,
    DTYPE_GROUPS,
    argument_rows,
    facts,
    one_line,
    signature,
)
from opsreg.core.opdef import OpDef
from opsreg.core.other_names import OTHER_NAMES, RECIPES
from opsreg.core.registry import BUILTINS, all_ops, lookup
from scripts.stub import stub

ROOT = Path(__file__).parents[1]
PATTERNS = ("schemas/*.json", "docs/ops/*.md", "opsreg/ops.pyi", "opsreg/catalogue/names.txt")
NOTICE = "<!-- Generated from the declarations by `python -m scripts.generate`. Do not edit. -->"


def generated_files() -> dict[str, str]:
    """The text of each generated file, by its path from the repository's root."""
    ops = all_ops(BUILTINS)
    families = {name: in_family(ops, name) for name in sorted({op.family for op in ops})}
    files = {"schemas/ops.schema.json": to_json(JSON_SCHEMA), "docs/ops/README.md": index(families)}
    files["opsreg/ops.pyi"] = stub(ops)
    files["opsreg/catalogue/names.txt"] = "\n".join(
        f"{name} {op.family}" for name, op in sorted(BUILTINS._ops.items())
    )
    for name, members in families.items():
        files[f"schemas/{name}.json"] = _on_short_lines(to_json(document(members)))
        files[f"docs/ops/{name}.md"] = family_page(name, members)
    return {path: f"{text}\n" for path, text in files.items()}


def stale_files(root: Path) -> dict[str, str | None]:
    """What each file that is out of date should hold. None marks one that should go."""
    wanted = generated_files()
    found = {
        path.relative_to(root).as_posix(): path.read_text("utf-8")
        for pattern in PATTERNS
        for path in root.glob(pattern)
    }
    return {p: wanted.get(p) for p in sorted(wanted | found) if wanted.get(p) != found.get(p)}


def regenerate(root: Path) -> None:
    for name, text in stale_files(root).items():
        path = root / name
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", newline="\n")
        print("removed" if text is None else "wrote", name)


def _on_short_lines(indented_json: str) -> str:
    """Puts each list of plain values, such as dtypes, on one line."""
    return re.sub(
        r"\[\n((?:.*[^\[{\n]\n)+?) *\]",
        lambda match: f"[{' '.join(line.strip() for line in match[1].splitlines())}]",
        indented_json,
    )


def index(families: dict[str, list[OpDef]]) -> str:
    ops = [op for members in families.values() for op in members]
    rows = [
        (f"[{name}]({name}.md)", ", ".join(map(_link, _forward(members))))
        for name, members in families.items()
    ]
    groups = [(word, str(dtypes)) for word, dtypes in DTYPE_GROUPS.items()]
    return _page(
        "Op reference",
        f"There are {len(_forward(ops))} ops, and {len(ops) - len(_forward(ops))} more that are "
        "their gradients. Call one with `opsreg.execute(name, *inputs, **attributes)`. "
        "[schemas/](../../schemas) holds the same declarations as JSON.",
        _table(("Family", "Ops"), rows),
        "## Reading an entry",
        "- In a signature `[x]` is optional, `*xs` is several arrays and `name=...` is required.\n"
        "- A host input stays on the CPU beside GPU arrays, and its contents may decide shapes.\n"
        "- In a shape a name is one size throughout, `*name` and `...` are any number of axes, `_` "
        "is any size, and `#` allows broadcasting.\n"
        "- An error names the constraint that refused the call.\n"
        "- `NAME_bp` has the attributes and constraints of `NAME`. It takes the same inputs and "
        "then `g`, the gradient of the first output, and `g_NAME` for any later one.",
        _table(("Type", "Dtypes"), groups),
        "## Names from NumPy, PyTorch and ONNX",
        "Errors, `opsreg list` and `opsreg describe` lead from these names to the ops, without "
        "regard to case or underscores. They do not run them, because the arguments differ.",
        _table(("Op", "Elsewhere"), _other_names(ops)),
    )


def _other_names(ops: Sequence[OpDef]) -> Iterable[tuple[str, str]]:
    for op in sorted(ops, key=lambda op: op.name):
        recipes = [f"{name} is `{how}`" for name, (base, how) in RECIPES.items() if base == op.name]
        if names := [*OTHER_NAMES.get(op.name, "").split(), *recipes]:
            yield _link(op), ", ".join(names)


def family_page(name: str, ops: Sequence[OpDef]) -> str:
    links = " · ".join(["[All families](README.md)", *map(_link, _forward(ops))])
    return _page(f"Ops: {name}", links, *(part for op in _forward(ops) for part in _entry(op)))


def _entry(op: OpDef) -> Iterable[str]:
    yield f"## {op.name}"
    yield f"`{signature(op)}`"
    yield _prose(op.doc)
    yield " ".join(facts(op))
    rows = [(f"`{name}`", *map(_prose, cells)) for name, *cells in argument_rows(op)]
    yield _table(ARGUMENT_COLUMNS, rows)
    yield "\n".join(f"- `{each.name}`: {_prose(one_line(each.doc))}" for each in op.constraints)
    if source := source_of(op):
        yield f"{source.kind.title()}:"
        yield f"```text\n{source.text}\n```"
    if op.gradient:
        gradient = lookup(BUILTINS, op.gradient)
        yield " ".join([f"Gradient: `{signature(gradient)}`.", *facts(gradient)])


def _forward(ops: Iterable[OpDef]) -> list[OpDef]:
    return [op for op in ops if op.gradient_of is None]


def _link(op: OpDef) -> str:
    return f"[{op.name}]({op.family}.md#{op.name.lower()})"


def _prose(text: str) -> str:
    """Keeps `code` and **bold**, and escapes what Markdown would make of arithmetic."""
    kept = r"`[^`]*`|(?<!\S)\*\*\w[^*]*\*\*(?!\w)"
    return re.sub(rf"({kept})|[*<~$\\]|(?<=\])\(|^[-+>#](?= )", _escaped, text, flags=re.MULTILINE)


def _escaped(match: re.Match[str]) -> str:
    return match[1] or f"\\{match[0]}"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _page(title: str, *blocks: str) -> str:
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, blocks)])


if __name__ == "__main__":
    regenerate(ROOT)
