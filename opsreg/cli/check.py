"""`opsreg check`: runs the conformance kit."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import click
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from opsreg.conformance.api import (
    EFFORTS,
    as_dtype_list,
    evaluator_of,
    require_dtypes,
    results_of,
    selection_of,
    settings_of,
    with_gradient,
)
from opsreg.conformance.peers import torch_implementations
from opsreg.conformance.reports.formats import as_json, as_junit, printable
from opsreg.conformance.reports.page import as_html
from opsreg.conformance.reports.results import DECLARATION, Report, Result, grouped
from opsreg.conformance.subjects import Subject, callable_subjects, chosen_devices, kernel_subjects
from opsreg.core.errors import OpError
from opsreg.core.files import atomic_write
from opsreg.core.kernel import CPU
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, all_ops, lookup

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim", "unsupported": "yellow"}
RANGES = click.option(
    "--range",
    "ranges",
    multiple=True,
    metavar="INPUT=LOW:HIGH",
    help="Keep an input's values within these. May be repeated.",
)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("check")
@click.argument("ops", nargs=-1)
@click.option(
    "--implementation", metavar="MODULE:FUNCTION", help="Test this instead of the kernels."
)
@click.option(
    "--against",
    metavar="RUNTIME",
    help="torch, alongside the kernels. Or in their place onnxruntime, onnx.reference, or a module "
    "with onnx's Backend interface.",
)
@click.option("--reference", metavar="MODULE:FUNCTION", help="Trust this for the right values.")
@click.option("--where", metavar="MODULE:FUNCTION", help="Only the cases that this accepts.")
@RANGES
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, max=86400, min_open=True),
    default=30,
    show_default=True,
    help="The seconds that a runtime has for one case.",
)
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
    reference: str | None,
    where: str | None,
    ranges: Sequence[str],
    timeout: float,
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
    if implementation and against not in (None, "torch"):
        raise OpError("give either --implementation or a runtime to check, not both")
    # They may declare ops.
    function, trusted, accepts = (
        None if x is None else _load(x) for x in (implementation, reference, where)
    )
    peer = _peer(against, timeout)
    chosen = _chosen_ops(ops, function is not None, peer)
    wanted = as_dtype_list(dtypes) or None
    require_dtypes(chosen, wanted, GLOBAL)
    places = chosen_devices(devices or None, for_callable=function is not None)
    if trusted is not None and len(ops) != 1:
        raise OpError(f"--reference needs the name of one op, got {len(ops)}")
    selection = selection_of(chosen, (), parsed_ranges(ranges), accepts)
    settings = attrs.evolve(
        settings_of(None, effort, seed, tails),
        evaluator=evaluator_of(None, chosen[0], trusted),
        selection=attrs.evolve(selection, for_onnx=peer.is_runtime),
    )

    results: list[Result] = []
    with _progress() as progress:
        task = progress.add_task("", total=len(chosen))
        for op in chosen:
            progress.update(task, description=printable(op.name))
            if function is not None:
                subjects = callable_subjects(function, places, GLOBAL)
            else:
                subjects = [] if peer.is_runtime else kernel_subjects(op, places, GLOBAL)
            if peer.has(op):
                version = peer.version(op.name)
                subjects.append(
                    Subject(peer.name, CPU, GLOBAL, version, is_runtime=peer.is_runtime)
                )
            results.extend(results_of(op, subjects, wanted, settings))
            progress.advance(task)

    report = Report(tuple(results))
    _show(report, _matrix(report) if peer.is_runtime else _table(report))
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


def parsed_ranges(given: Sequence[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in given:
        name, _, ends = text.partition("=")
        try:
            low, high = map(float, ends.split(":"))
        except ValueError:
            raise OpError(f"--range: expected INPUT=LOW:HIGH, got {text!r}") from None
        ranges[name] = low, high
    return ranges


class _Peer(NamedTuple):
    """What `--against` names."""

    name: str = ""
    has: Callable[[OpDef], bool] = lambda _: False
    version: Callable[[str], Any] = str
    is_runtime: bool = False


def _peer(name: str | None, timeout: float) -> _Peer:
    if name is None:
        return _Peer()
    if name == "torch":
        versions = torch_implementations()
        return _Peer(name, lambda op: op.name in versions, versions.__getitem__)
    from opsreg.conformance.peers.runtimes import RuntimeVersion, has_onnx_form, process_of

    process_of(name).start()  # so that a wrong name is bad input, and not a failure in every case
    has = cache(lambda op: not op.gradient_of and has_onnx_form(op))
    return _Peer(name, has, lambda op: RuntimeVersion(name, op, timeout), is_runtime=True)


def _chosen_ops(names: Sequence[str], has_function: bool, peer: _Peer) -> list[OpDef]:
    named = [lookup(GLOBAL, name) for name in names]
    if has_function and len(named) != 1:
        raise OpError(f"--implementation needs the name of one op, got {len(named)}")
    for op in (each for each in named if peer.name and not peer.has(each)):
        lack = "standard ONNX form" if peer.is_runtime else "PyTorch version"
        raise OpError(f"there is no {lack} of {op.name} to test")
    if not named:
        return [op for op in all_ops(GLOBAL) if not peer.name or peer.has(op)]
    if has_function or peer.is_runtime:
        return list(dict.fromkeys(named))
    return list(dict.fromkeys(each for op in named for each in with_gradient(op, GLOBAL)))


def _progress() -> Progress:
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (*Progress.get_default_columns()[1:], name)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _show(report: Report, table: Table) -> None:
    for result in report.results:
        if result.failures:
            click.echo(printable(str(result)))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    click.echo(printable(report.summary))


def _matrix(report: Report) -> Table:
    """One runtime's operators by dtype, without the dtypes in which it ran nothing."""
    from opsreg.onnx.exporting import onnx_operators

    ran = {result.dtype for result in report.results if result.cases}
    dtypes = [name for name in report.dtypes if name in ran]
    caption = "ok* passed the cases that it supports, and - supports none."
    table = Table("op", "operator", *dtypes, box=None, caption=caption, pad_edge=False)
    table.padding = (0, 1, 0, 0)
    for op, results in grouped(report.results, lambda result: result.op).items():
        cells = {x.dtype: Text(_mark(x), _STYLES[x.status]) for x in results}
        operators = " ".join(onnx_operators(lookup(GLOBAL, op))[:1]) or "(several)"
        table.add_row(Text(printable(op)), operators, *(cells.get(x, Text()) for x in dtypes))
    return table


def _mark(result: Result) -> str:
    if result.status == "passed":
        return "ok*" if result.unsupported else "ok"
    return {"failed": "FAILED", "unsupported": "-"}.get(result.status, "")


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
