"""`opsreg cases`: writes the conformance kit's cases as ONNX test data."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs
import click

from opsreg.cli.check import Ranges, range_option
from opsreg.cli.terminal import FOLDER
from opsreg.conformance.api import EFFORTS, selection_of, settings_of
from opsreg.conformance.examples import examples_of
from opsreg.conformance.peers.runtimes import has_onnx_form
from opsreg.conformance.reports.onnx_layout import write_example
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, all_ops, lookup


@click.command("cases")
@click.argument("ops", nargs=-1)
@click.option("--out", required=True, type=FOLDER, help="The folder, which is made if need be.")
@click.option("--dtype", "dtypes", multiple=True, help="Only this dtype. May be repeated.")
@click.option("--effort", type=click.Choice(EFFORTS), default="full", show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@range_option
def command(
    ops: Sequence[str], out: Path, dtypes: Sequence[str], effort: str, seed: int, ranges: Ranges
) -> None:
    """Write the cases of OPS, or of every op, as ONNX models with data and tolerances."""
    chosen = _chosen_ops(ops)
    selection = selection_of(chosen, dtypes or None, ranges=ranges)
    settings = settings_of(None, effort, seed, selection=attrs.evolve(selection, for_onnx=True))
    for op, dtype in ((each, dtype) for each in chosen for dtype in selection.dtypes_of(each)):
        for taken in out.glob(f"{_stem(op)}_{dtype.name}_[0-9]*"):
            raise OpError(f"{taken} is there already: give a folder without such cases")
    out.mkdir(parents=True, exist_ok=True)
    total = 0
    for op in chosen:
        count = 0
        for example in examples_of(op, settings):
            count += write_example(example, out / f"{_stem(op)}_{example.dtype}_{count:04}")
        total += count
    click.echo(f"wrote {total} cases to {out}")


def _chosen_ops(names: Sequence[str]) -> list[OpDef]:
    if not names:
        return [op for op in all_ops(GLOBAL) if not op.gradient_of and has_onnx_form(op)]
    named = list(dict.fromkeys(lookup(GLOBAL, name) for name in names))
    for op in named:
        if op.random or not has_onnx_form(op):
            reason = "its results are random" if op.random else "it has no standard ONNX form"
            raise OpError(f"cannot write cases of {op.name}: {reason}")
    return named


def _stem(op: OpDef) -> str:
    return "test_" + re.sub(r"\W", "_", op.name)
