"""`opsreg diff`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from opsreg.cli.archives import read_archive, write_archive
from opsreg.cli.model import FILE, named_sizes, shown
from opsreg.conformance.divergence import Diff, Divergence, Skip, diff
from opsreg.core.files import atomic_write
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.onnx.loading import load, read_model

NAMES_PER_REASON = 5


@click.command("diff")
@click.argument("path", metavar="MODEL", type=FILE)
@click.option(
    "--against",
    default="onnxruntime",
    show_default=True,
    help="onnxruntime, onnx.reference, unoptimized, or another device such as cuda.",
)
@click.option("--inputs", type=FILE, help="A .npz file of inputs. Any others are random.")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="A size for random inputs.")
@click.option("--device", default="cpu", show_default=True, help="Where the first side runs.")
@click.option(
    "--save",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write each diverging node to this folder, as a model with its inputs.",
)
@click.option(
    "--max-tensor-bytes",
    "limit",
    type=click.IntRange(min=0),
    default=MAX_TENSOR_BYTES,
    help="As in `opsreg model`.",
)
def command(
    path: Path,
    against: str,
    inputs: Path | None,
    dims: tuple[str, ...],
    device: str,
    save: Path | None,
    limit: int,
) -> None:
    """Find the nodes of an ONNX model at which two runtimes diverge."""
    result = diff(
        path,
        against,
        inputs=_read_inputs(inputs, path) if inputs else None,
        dims=named_sizes(dims, load(path, max_tensor_bytes=limit)) if dims else None,
        device=device,
        max_tensor_bytes=limit,
    )
    for number, divergence in enumerate(result.divergences, 1):
        _print_divergence(divergence)
        if save:
            click.echo(f"  saved as {click.format_filename(_save(divergence, save, number))}")
    _print_skips(result.skipped)
    click.echo(_summary(result))
    if not result.passed:
        raise click.exceptions.Exit(1)


def _read_inputs(archive: Path, model: Path) -> dict[str, Any]:
    """The arrays NAME/0, NAME/1 and so on make up a sequence, as `write_archive` stores one."""
    arrays: dict[str, Any] = read_archive(archive)
    for each in read_model(model).graph.input:
        if each.type.HasField("sequence_type"):
            elements = arrays[each.name] = list(arrays.get(each.name, ()))
            while (key := f"{each.name}/{len(elements)}") in arrays:
                elements.append(arrays.pop(key))
    return arrays


def _print_divergence(divergence: Divergence) -> None:
    click.echo(f"{shown(divergence.node)} ({shown(divergence.op)}) diverges")
    click.echo(f"  {shown(divergence.message)}")
    errors = ", ".join(f"{side} is off by {error:.3g}" for side, error in divergence.errors.items())
    nearer = f"{divergence.nearer or 'neither'} is nearer the float64 result: {errors}"
    click.echo(f"  {nearer if errors else 'there is no float64 result to judge by'}")


def _save(divergence: Divergence, folder: Path, number: int) -> Path:
    name = re.sub(r"[^A-Za-z0-9]+", "_", divergence.node)[-80:].strip("_")
    path = folder / f"{number}_{name}.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    write_archive(path.with_suffix(".npz"), divergence.inputs)
    with atomic_write(path) as file:
        file.write(divergence.model.SerializeToString())
    return path


def _print_skips(skipped: Sequence[Skip]) -> None:
    by_reason = defaultdict(list)
    for skip in skipped:
        by_reason[skip.reason].append(f"{shown(skip.node)} ({shown(skip.op)})")
    for reason, nodes in by_reason.items():
        rest = len(nodes) - NAMES_PER_REASON
        more = f" and {rest} more" if rest > 0 else ""
        click.echo(f"Skipped {', '.join(nodes[:NAMES_PER_REASON])}{more}: {shown(reason)}")


def _summary(result: Diff) -> str:
    counts = (
        f"{result.compared} compared, {len(result.divergences)} diverging, "
        f"{len(result.skipped)} skipped"
    )
    warning = "" if result.compared else ". Nothing was compared, so this is no pass"
    return f"{' against '.join(result.sides)}: {counts}{warning}"
