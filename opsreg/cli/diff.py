"""`opsreg diff`."""

import re
import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import attrs
import click

from opsreg.cli.catalogue import to_json
from opsreg.cli.model import dims_option, limit_option
from opsreg.cli.terminal import FILE, FOLDER, shown, table
from opsreg.cli.values import read_feeds, write_archive, write_file
from opsreg.conformance.divergence.api import diff
from opsreg.conformance.divergence.formats import conclusions, divergence_lines, drift_sections
from opsreg.conformance.divergence.page import as_html
from opsreg.conformance.divergence.results import Diff, Divergence, Skip
from opsreg.conformance.reports.results import grouped
from opsreg.onnx.loading import read_source

JSON_VERSION = 1
NAMES_PER_REASON = 5
STANDARD_OUTPUT = "-"


@click.command("diff")
@click.argument("path", metavar="MODEL", type=FILE)
@click.option(
    "--against",
    default="onnxruntime",
    show_default=True,
    help="onnxruntime, onnx.reference, unoptimized, a device such as cuda, or a second model.",
)
@click.option("--inputs", type=FILE, help="A .npz file of inputs. Any others are random.")
@dims_option
@click.option("--device", default="cpu", show_default=True, help="Where the first side runs.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="Fail if an output's relative error is larger. For two models the default is 1e-4.",
)
@click.option(
    "--json",
    "json_path",
    type=FILE,
    is_flag=False,
    flag_value=STANDARD_OUTPUT,
    metavar="[FILE]",
    help="Print JSON instead, or write it to a file.",
)
@click.option("--html", "html_path", type=FILE, help="Write a page with a plot of the error.")
@click.option("--save", type=FOLDER, help="Write each diverging node here, with its inputs.")
@limit_option
def command(
    path: Path,
    inputs: Path | None,
    json_path: Path | None,
    html_path: Path | None,
    save: Path | None,
    **options: Any,
) -> None:
    """Find where two runtimes, or two versions of an ONNX model, part ways."""
    feeds = read_feeds(inputs, read_source(path)[0].graph.input) if inputs else None
    result = diff(path, inputs=feeds, **options)
    saved = [_save(each, save, n) for n, each in enumerate(result.divergences, 1)] if save else []
    if str(json_path) == STANDARD_OUTPUT:
        click.echo(_as_json(result), nl=False)
    else:
        _print_report(result, saved)
        if json_path:
            write_file(json_path, _as_json(result).encode())
    if html_path:
        write_file(html_path, as_html(result).encode())
    sys.exit(0 if result.passed else 1)


def _as_json(result: Diff) -> str:
    fields = attrs.asdict(result, filter=attrs.filters.exclude("model", "inputs"))
    return to_json({"version": JSON_VERSION, "passed": result.passed, **fields}, indent=1) + "\n"


def _print_report(result: Diff, saved: Sequence[Path]) -> None:
    for title, columns, rows in drift_sections(result):
        click.echo(f"{title}\n{table(columns, rows)}\n")
    for divergence, path in zip_longest(result.divergences, saved):
        click.echo("\n  ".join(map(shown, divergence_lines(divergence))))
        if path:
            click.echo(f"  saved as {click.format_filename(path)}")
    _print_skips(result.skipped)
    click.echo("\n".join(map(shown, conclusions(result))))


def _save(divergence: Divergence, folder: Path, number: int) -> Path:
    name = re.sub(r"[^A-Za-z0-9]+", "_", divergence.node)[-80:].strip("_")
    path = folder / f"{number}_{name}.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    write_archive(path.with_suffix(".npz"), divergence.inputs)
    write_file(path, divergence.model.SerializeToString())
    return path


def _print_skips(skipped: Sequence[Skip]) -> None:
    for reason, skips in grouped(skipped, lambda skip: skip.reason).items():
        nodes = [f"{shown(skip.node)} ({shown(skip.op)})" for skip in skips]
        rest = len(nodes) - NAMES_PER_REASON
        more = f" and {rest} more" if rest > 0 else ""
        click.echo(f"Skipped {', '.join(nodes[:NAMES_PER_REASON])}{more}: {shown(reason)}")
