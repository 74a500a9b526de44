"""`opsreg describe`."""

import click

import opsreg
from opsreg.cli.catalogue import SCHEMA_VERSION, entry, to_json
from opsreg.cli.terminal import json_option, print_table
from opsreg.cli.wording import ARGUMENT_COLUMNS, argument_rows, facts, one_line, signature


@click.command("describe")
@click.argument("name", metavar="OP")
@json_option
def command(name: str, as_json: bool) -> None:
    """Show an op's arguments, constraints and gradient."""
    op = opsreg.get_op(name)
    if as_json:
        click.echo(to_json({"schema_version": SCHEMA_VERSION, **entry(op)}))
        return
    about = " ".join([f"Family: {op.family}.", *facts(op)])
    click.echo("\n\n".join(filter(None, [signature(op), op.doc, about])) + "\n")
    print_table(ARGUMENT_COLUMNS, argument_rows(op))
    if op.constraints:
        click.echo()
        print_table(("Constraint", "Requires"), [(c.name, one_line(c.doc)) for c in op.constraints])
    if op.gradient:
        click.echo(f"\nGradient: {signature(opsreg.get_op(op.gradient))}")
