"""`opsreg cases`: writes the conformance kit's cases as ONNX test data."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs
import click

from opsreg.cli.check import RANGES, parsed_ranges
from opsreg.conformance.api import EFFORTS, as_dtype_list, require_dtypes, selection_of, settings_of
from opsreg.conformance.cases.making import declared_dtypes
from opsreg.conformance.examples import examples_of
from opsreg.conformance.peers.runtimes import has_onnx_form
from opsreg.conformance.reports.onnx_layout import write_example
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, all_ops, lookup


@click.command("cases")
@click.argument("ops", nargs=-1)
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write in. It is made if need be.",
)
@click.option("--dtype", "dtypes", multiple=True, help="Only this dtype. May be repeated.")
@click.option("--effort", type=click.Choice(EFFORTS), default="full", show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@RANGES
def command(
    ops: Sequence[str],
    out: Path,
    dtypes: Sequence[str],
    effort: str,
    seed: int,
    ranges: Sequence[str],
) -> None:
    """Write the cases of OPS, or of every op, as ONNX models with data and tolerances."""
    chosen = _chosen_ops(ops)
    wanted = as_dtype_list(dtypes) or None
    require_dtypes(chosen, wanted, GLOBAL)
    selection = attrs.evolve(selection_of(chosen, (), parsed_ranges(ranges), None), for_onnx=True)
    settings = attrs.evolve(settings_of(None, effort, seed, tails=True), selection=selection)
    for op, dtype in ((x, dtype) for x in chosen for dtype in declared_dtypes(x).names):
        if not wanted or dtype in [each.name for each in wanted]:
            for taken in out.glob(f"{_stem(op)}_{dtype}_[0-9]*"):
                raise OpError(f"{taken} is there already: give a folder without such cases")
    out.mkdir(parents=True, exist_ok=True)
    total = 0
    for op in chosen:
        count = 0
        for example in examples_of(op, wanted, settings):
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
