"""`opsreg check`: runs the conformance kit."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from opsreg.conformance.api import (
    EFFORTS,
    as_dtype_list,
    require_dtypes,
    results_of,
    settings_of,
    with_gradient,
)
from opsreg.conformance.peers import TORCH_DTYPES, torch_implementations
from opsreg.conformance.reports.formats import as_json, as_junit, printable
from opsreg.conformance.reports.page import as_html
from opsreg.conformance.reports.results import DECLARATION, Report, Result, grouped
from opsreg.conformance.subjects import callable_subjects, chosen_devices, kernel_subjects
from opsreg.core.errors import OpError
from opsreg.core.files import atomic_write
from opsreg.core.kernel import CPU
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, all_ops, lookup

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("check")
@click.argument("ops", nargs=-1)
@click.option(
    "--implementation", metavar="MODULE:FUNCTION", help="Test this instead of the kernels."
)
@click.option("--against", type=click.Choice(["torch"]), help="Test PyTorch's version alongside.")
@click.option("--dtype", "dtypes", multiple=True, help="Only this dtype. May be repeated.")
@click.option(
    "--device",
    "devices",
    multiple=True,
    type=click.Choice(["cpu", "cuda"]),
    help="Only this device.",
)
@click.option("--effort", type=click.Choice(EFFORTS), default="full", show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--tails/--no-tails", default=True, help="Whether a tail lost to cancellation fails.")
@click.option("--json", "json_path", type=_FILE, help="Write the results as JSON.")
@click.option("--junit", "junit_path", type=_FILE, help="Write the results as JUnit XML.")
@click.option("--html", "html_path", type=_FILE, help="Write a page with error plots.")
def command(
    ops: Sequence[str],
    implementation: str | None,
    against: str | None,
    dtypes: Sequence[str],
    devices: Sequence[str],
    effort: str,
    seed: int,
    tails: bool,
    json_path: Path | None,
    junit_path: Path | None,
    html_path: Path | None,
) -> None:
    """Test the kernels of OPS and of their gradients, or of every op."""
    files = [(json_path, as_json), (junit_path, as_junit), (html_path, as_html)]
    for path, _ in files:
        if path is not None and not path.parent.is_dir():  # found now, and not after the run
            raise OpError(f"cannot write {path}: there is no folder {path.parent}")
    function = None if implementation is None else _load(implementation)  # it may declare ops
    peers = torch_implementations() if against else {}
    chosen = _chosen_ops(ops, function is not None, peers)
    wanted = as_dtype_list(dtypes) or (list(TORCH_DTYPES) if against else None)
    require_dtypes(chosen, wanted, GLOBAL)
    places = chosen_devices(devices or None, for_callable=function is not None)
    settings = settings_of(None, effort, seed, tails)

    results: list[Result] = []
    with _progress() as progress:
        task = progress.add_task("", total=len(chosen))
        for op in chosen:
            progress.update(task, description=printable(op.name))
            if function is None:
                subjects = kernel_subjects(op, places, GLOBAL)
            else:
                subjects = callable_subjects(function, places, GLOBAL)
            if against:
                subjects += callable_subjects(peers[op.name], [CPU], GLOBAL, against)
            results.extend(results_of(op, subjects, wanted, settings))
            progress.advance(task)

    report = Report(tuple(results))
    _show(report)
    for path, render in files:
        if path is not None:
            with atomic_write(path) as file:
                file.write(render(report).encode())
    sys.exit(0 if report.passed else 1)


def _load(name: str) -> Callable[..., Any]:
    sys.path.insert(0, os.curdir)  # as `python -m` does
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:
        raise OpError(f"cannot load {name!r} as MODULE:FUNCTION: {error!r}") from error
    return function


def _chosen_ops(names: Sequence[str], has_function: bool, peers: dict[str, Any]) -> list[OpDef]:
    named = [lookup(GLOBAL, name) for name in names]
    if has_function and len(named) != 1:
        raise OpError(f"--implementation needs the name of one op, got {len(named)}")
    for op in named if peers else ():
        if op.name not in peers:
            known = ", ".join(name for name in peers if not name.endswith("_bp"))
            raise OpError(f"there is no PyTorch version of {op.name} to test; there are {known}")
    if not named:
        return [op for op in all_ops(GLOBAL) if not peers or op.name in peers]
    if has_function:
        return named
    return list(dict.fromkeys(each for op in named for each in with_gradient(op, GLOBAL)))


def _progress() -> Progress:
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (*Progress.get_default_columns()[1:], name)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _show(report: Report) -> None:
    for result in report.results:
        if result.failures:
            click.echo(printable(str(result)))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(_table(report))
    click.echo(printable(report.summary))


def _table(report: Report) -> Table:
    """Kernels side by side. Dtypes with nothing to measure share a row."""
    labels = list(grouped((x for x in report.results if x.dtype), lambda result: result.label))
    headers = (Column(Text(printable(name))) for name in ("op", "dtype", *labels))
    table = Table(*headers, box=None, caption="A figure is the largest error in ULP.")
    for op, results in grouped(report.results, lambda result: result.op).items():
        rows: list[tuple[list[str], list[Text]]] = []
        for dtype, row in grouped(results, lambda result: result.dtype).items():
            by_label = {x.label: Text(x.brief, _STYLES[x.status]) for x in row}
            cells = [by_label.get(x, Text()) for x in labels] if dtype else [*by_label.values()]
            if dtype and rows and rows[-1][0] != [DECLARATION] and rows[-1][1] == cells:
                rows[-1][0].append(dtype)
            else:
                rows.append(([dtype or DECLARATION], cells))
        for position, (dtypes, cells) in enumerate(rows):
            names = (
                ", ".join(dtypes) if len(dtypes) <= 2 else f"{dtypes[0]} and {len(dtypes) - 1} more"
            )
            table.add_row(Text("" if position else printable(op)), names, *cells)
    return table
