"""Prints text and tables. Nothing printed is ever read as markup."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table

import opsreg
from opsreg import nd4j

PIPED_WIDTH = 10_000
"""Without a terminal each row is one line, for `grep`."""

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
nd4j_option = click.option(
    "--nd4j",
    "library",
    is_flag=True,
    callback=lambda _context, _option, given: nd4j if given else opsreg,
    help="Use the ops of opsreg.nd4j, with libnd4j's names and forms.",
)
"""Gives a command the module whose `get_op` and `list_ops` it is to use."""


def shown(text: object) -> str:
    """A name from a file, which must not be able to steer the terminal."""
    return str(text) if str(text).isprintable() else ascii(text)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    headers = (Column(name, overflow="fold") for name in columns)
    grid = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(shown, row))
    width = None if sys.stdout.isatty() else PIPED_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
