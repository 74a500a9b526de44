"""`opsreg diff`."""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import attrs
import click

from opsreg.cli.catalogue import to_json
from opsreg.cli.model import limit_option, named_sizes
from opsreg.cli.terminal import FILE, FOLDER, shown, table
from opsreg.cli.values import read_archive, write_archive, write_file
from opsreg.conformance.divergence import Diff, Divergence, Skip, diff
from opsreg.conformance.divergence.formats import conclusions, divergence_lines, drift_sections
from opsreg.conformance.divergence.page import as_html
from opsreg.core.errors import Mismatch
from opsreg.onnx.loading import load, read_model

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
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="A size for random inputs.")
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
    against: str,
    inputs: Path | None,
    dims: tuple[str, ...],
    device: str,
    tolerance: float | None,
    json_path: Path | None,
    html_path: Path | None,
    save: Path | None,
    limit: int,
) -> None:
    """Find where two runtimes, or two versions of an ONNX model, part ways."""
    result = diff(
        path,
        against,
        inputs=_read_inputs(inputs, path) if inputs else None,
        dims=named_sizes(dims, load(path, max_tensor_bytes=limit)) if dims else None,
        device=device,
        tolerance=tolerance,
        max_tensor_bytes=limit,
    )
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


def _read_inputs(archive: Path, model: Path) -> dict[str, Any]:
    """Sequences and maps are put together from the arrays that `write_archive` makes of them."""
    arrays: dict[str, Any] = read_archive(archive)
    for each in read_model(model).graph.input:
        if each.type.HasField("sequence_type"):
            elements = arrays[each.name] = list(arrays.get(each.name, ()))
            while (key := f"{each.name}/{len(elements)}") in arrays:
                elements.append(arrays.pop(key))
        parts = f"{each.name}/keys", f"{each.name}/values"
        if each.type.HasField("map_type") and all(part in arrays for part in parts):
            keys, values = (arrays.pop(part).ravel().tolist() for part in parts)
            if len(keys) != len(values):
                raise Mismatch(parts[1], f"{len(keys)} values, one for each key", len(values))
            arrays[each.name] = dict(zip(keys, values, strict=True))
    return arrays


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
    by_reason = defaultdict(list)
    for skip in skipped:
        by_reason[skip.reason].append(f"{shown(skip.node)} ({shown(skip.op)})")
    for reason, nodes in by_reason.items():
        rest = len(nodes) - NAMES_PER_REASON
        more = f" and {rest} more" if rest > 0 else ""
        click.echo(f"Skipped {', '.join(nodes[:NAMES_PER_REASON])}{more}: {shown(reason)}")
