"""`opsreg check`: runs the conformance kit."""

import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from opsreg.cli.terminal import FILE
from opsreg.cli.values import write_file
from opsreg.conformance.api import EFFORTS, results_of, selection_of, settings_of, with_gradient
from opsreg.conformance.reports.formats import as_json, as_junit
from opsreg.conformance.reports.markup import printable
from opsreg.conformance.reports.page import as_html
from opsreg.conformance.reports.results import DECLARATION, Report, Result, grouped
from opsreg.conformance.subjects import Subject, chosen_devices, subjects_of
from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, all_ops, lookup

Ranges = dict[str, tuple[float, float]]
_REPORTS = {"json": as_json, "junit": as_junit, "html": as_html}
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim", "unsupported": "yellow"}


def _loaded(_context: click.Context, _option: click.Parameter, name: str | None) -> Any:
    if name is None:
        return None
    sys.path.insert(0, os.curdir)  # as `python -m` does
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise OpError(f"cannot load {name!r} as MODULE:FUNCTION: {error!r}") from error


def _ranges(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> Ranges:
    ranges = {}
    for text in given:
        name, _, ends = text.partition("=")
        try:
            low, high = map(float, ends.split(":"))
        except ValueError:
            raise OpError(f"--range: expected INPUT=LOW:HIGH, got {text!r}") from None
        ranges[name] = low, high
    return ranges


_function_option = partial(click.option, metavar="MODULE:FUNCTION", callback=_loaded)
range_option = click.option(
    "--range",
    "ranges",
    multiple=True,
    metavar="INPUT=LOW:HIGH",
    callback=_ranges,
    help="Keep an input's values within these. May be repeated.",
)


@click.command("check")
@click.argument("ops", nargs=-1)
@_function_option("--implementation", help="Test this instead of the kernels.")
@click.option(
    "--against",
    metavar="RUNTIME",
    help="torch, alongside the kernels. Or in their place onnxruntime, onnx.reference, or a module "
    "with onnx's Backend interface.",
)
@_function_option("--reference", help="Trust this for the right values.")
@_function_option("--where", help="Only the cases that this accepts.")
@range_option
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, max=86400, min_open=True),
    default=30,
    show_default=True,
    help="The seconds that a runtime has for one case.",
)
@click.option("--dtype", "dtypes", multiple=True, help="Only this dtype. May be repeated.")
@click.option("--device", "devices", multiple=True, help="Only this device: cpu or cuda.")
@click.option("--effort", type=click.Choice(EFFORTS), default="full", show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--tails/--no-tails", default=True, help="Whether a tail lost to cancellation fails.")
@click.option("--json", type=FILE, help="Write the results as JSON.")
@click.option("--junit", type=FILE, help="Write the results as JUnit XML.")
@click.option("--html", type=FILE, help="Write a page with error plots.")
def command(
    ops: Sequence[str],
    implementation: Callable[..., Any] | None,
    against: str | None,
    reference: Callable[..., Any] | None,
    where: Callable[..., Any] | None,
    ranges: Ranges,
    timeout: float,
    dtypes: Sequence[str],
    devices: Sequence[str],
    effort: str,
    seed: int,
    tails: bool,
    **reports: Path | None,
) -> None:
    """Test the kernels of OPS and of their gradients, or of every op."""
    files = [(path, _REPORTS[form]) for form, path in reports.items() if path is not None]
    for path in (path for path, _ in files if not path.parent.is_dir()):  # before the run
        raise OpError(f"cannot write {path}: there is no folder {path.parent}")
    is_runtime = against not in (None, "torch")
    if implementation is not None and is_runtime:
        raise OpError("give either --implementation or a runtime to check, not both")
    for option, function in (("--reference", reference), ("--implementation", implementation)):
        if function is not None and len(ops) != 1:
            raise OpError(f"{option} needs the name of one op, got {len(ops)}")
    named = [lookup(GLOBAL, name) for name in ops]
    with_gradients = (each for op in named for each in with_gradient(op, GLOBAL))
    chosen = list(dict.fromkeys(named if implementation or is_runtime else with_gradients))
    peers = {} if against is None else _peers(against, chosen or all_ops(GLOBAL), timeout)
    for op in (each for each in named if against and each not in peers):
        lack = "standard ONNX form" if is_runtime else "PyTorch version"
        raise OpError(f"there is no {lack} of {op.name} to test")
    chosen = chosen or list(peers or all_ops(GLOBAL))
    places = chosen_devices(devices or None, for_callable=implementation is not None)
    selection = selection_of(chosen, dtypes or None, (), ranges, where)
    selection = attrs.evolve(selection, for_onnx=is_runtime)
    settings = settings_of(None, effort, seed, tails, selection, {chosen[0]: reference})

    results: list[Result] = []
    with click.progressbar(
        chosen,
        hidden=not sys.stderr.isatty(),
        item_show_func=lambda op: printable(op.name) if op else None,
        file=sys.stderr,
    ) as progress:
        for op in progress:
            subjects = [] if is_runtime else subjects_of(op, implementation, places, GLOBAL)
            subjects += [peers[op]] if op in peers else []
            results.extend(results_of(op, subjects, settings))

    report = Report(tuple(results))
    _show(report, _matrix(report) if is_runtime else _table(report))
    for path, render in files:
        write_file(path, render(report).encode())
    sys.exit(0 if report.passed else 1)


def _peers(name: str, ops: Sequence[OpDef], timeout: float) -> dict[OpDef, Subject]:
    """The versions of the ops in what `--against` names, where it has them."""
    if name == "torch":
        if importlib.util.find_spec("torch") is None:
            raise OpError("comparing with PyTorch needs it installed: pip install torch")
        from opsreg.conformance.peers.pytorch import torch_implementations

        versions = torch_implementations()
        return {x: Subject(name, CPU, GLOBAL, versions[x.name]) for x in ops if x.name in versions}
    from opsreg.conformance.peers.runtimes import RuntimeVersion, has_onnx_form, process_of

    process_of(name)  # so that a wrong name is bad input, and not a failure in every case
    exported = (op for op in ops if not op.gradient_of and has_onnx_form(op))
    functions = {op: RuntimeVersion(name, op.name, timeout) for op in exported}
    return {op: Subject(name, CPU, GLOBAL, x, is_runtime=True) for op, x in functions.items()}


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
            many = f"{dtypes[0]} and {len(dtypes) - 1} more"
            names = many if len(dtypes) > 2 else ", ".join(dtypes)
            table.add_row(Text("" if position else printable(op)), names, *cells)
    return table
