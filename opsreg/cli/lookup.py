"""`opsreg list`, `describe` and `schema`: the commands that look ops up."""

import textwrap
from types import ModuleType

import click

import opsreg
from opsreg.cli.catalogue import JSON_SCHEMA, SCHEMA_VERSION, document, entry, in_family, to_json
from opsreg.cli.sources import source_of
from opsreg.cli.terminal import json_option, nd4j_option, table
from opsreg.cli.wording import ARGUMENT_COLUMNS, argument_rows, facts, one_line, signature, summary
from opsreg.core.other_names import Lead, lead


def _lead(name: str) -> Lead:
    """The ops that another library's name stands for."""
    return lead(name, [each for op in opsreg.list_ops() for each in op.names])


@click.command("list")
@click.argument("text", default="")
@click.option("--family", metavar="NAME", help="List only this family.")
@nd4j_option
@json_option
def list_command(text: str, family: str | None, library: ModuleType, as_json: bool) -> None:
    """List the ops, or those with TEXT in a name, or that NumPy, PyTorch or ONNX calls TEXT."""
    members, found = in_family(library.list_ops(), family), _lead(text)
    meant = [op for op in members if set(found.ops) & set(op.names)]
    named = [op for op in members if any(text.lower() in name.lower() for name in op.names)]
    ops = list(dict.fromkeys([*meant, *named]))
    if as_json:
        click.echo(to_json(document(ops)))
    elif not ops:
        click.echo(f"No op has {text!r} in its name.")
    else:
        # A gradient op is named in its forward op's row, if that is there.
        names = {op.name for op in ops}
        rows = [
            (f"{op.name} {op.gradient or ''}", op.family, summary(op))
            for op in ops
            if op.gradient_of not in names
        ]
        click.echo(table(("Op and gradient", "Family", "Summary"), rows))
        if meant and found.recipe:
            click.echo(f"\nAs other libraries mean it, {text} is {found.recipe}.")


@click.command("describe")
@click.argument("name", metavar="OP")
@nd4j_option
@json_option
def describe_command(name: str, library: ModuleType, as_json: bool) -> None:
    """Show an op's arguments, constraints and gradient.

    OP may also be a name from NumPy, PyTorch or ONNX.
    """
    ops = _ops_meant(name, library)
    if as_json:
        click.echo(to_json({"schema_version": SCHEMA_VERSION, **entry(ops[0])}))
    else:
        click.echo("\n\n".join(_described(op, library) for op in ops))


def _ops_meant(name: str, library: ModuleType) -> list[opsreg.OpDef]:
    """Says on standard error how they relate to the name, if it is not theirs."""
    found = _lead(name)
    meant = list(map(library.get_op, found.ops))
    try:
        own = [library.get_op(name)]
    except opsreg.OpError:
        if not meant:
            raise
        own = []
    if meant and not set(own) & set(meant):
        how = found.recipe or f"{' or '.join(found.ops)}, whose arguments may differ"
        click.echo(f"As other libraries mean it, {name} is {how}.\n", err=True)
    return own or meant


def _described(op: opsreg.OpDef, library: ModuleType) -> str:
    about = " ".join([f"Family: {op.family}.", *facts(op)])
    parts = [signature(op), op.doc, about, table(ARGUMENT_COLUMNS, argument_rows(op))]
    if rows := [(each.name, one_line(each.doc)) for each in op.constraints]:
        parts.append(table(("Constraint", "Requires"), rows))
    if source := source_of(op):
        parts.append(f"{source.kind.title()}:\n{textwrap.indent(source.text, '    ')}")
    if op.gradient:
        parts.append(f"Gradient: {signature(library.get_op(op.gradient))}")
    return "\n\n".join(filter(None, parts))


@click.command("schema")
@click.argument("names", metavar="[OP]...", nargs=-1)
@click.option("--family", metavar="NAME", help="Print this family's ops.")
@nd4j_option
@click.option("--json-schema", is_flag=True, help="Print the JSON Schema that the output follows.")
@click.option("--json", is_flag=True, expose_value=False, help="The output is JSON in any case.")
def schema_command(
    names: tuple[str, ...], family: str | None, library: ModuleType, json_schema: bool
) -> None:
    """Print the declarations of some ops, or of all, as JSON."""
    if bool(names) + (family is not None) + json_schema > 1:
        raise click.UsageError("give only one of OP, --family and --json-schema")
    if json_schema:
        click.echo(to_json(JSON_SCHEMA))
    else:
        ops = map(library.get_op, names) if names else in_family(library.list_ops(), family)
        click.echo(to_json(document(ops)))
