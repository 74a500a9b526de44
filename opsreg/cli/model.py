"""`opsreg model`."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from opsreg.cli.terminal import FILE, shown, table
from opsreg.cli.values import flattened, read_feeds, write_archive
from opsreg.conformance.random_inputs import random_feeds
from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU
from opsreg.graph.ir import describe, spec_of_array
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.profiles import Timing
from opsreg.graph.runtime.session import Session
from opsreg.onnx.loading import graph_of, read_source
from opsreg.onnx.package import onnx
from opsreg.onnx.structure import all_nodes
from opsreg.onnx.tensors import spec_of_type

SLOWEST_NODES = 20


def _sizes(_context: click.Context, _option: click.Option, given: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for text in given:
        name, _, size = text.rpartition("=")
        if not size.isdecimal():
            raise OpError(f"--dim: expected NAME=SIZE, got {text!r}")
        sizes[name] = int(size)
    return sizes


dims_option = click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=SIZE",
    callback=_sizes,
    help="A size for random inputs.",
)
limit_option = click.option(
    "--max-tensor-bytes",
    type=click.IntRange(min=0),
    default=MAX_TENSOR_BYTES,
    show_default=True,
    help="Refuse any larger tensor.",
)


@click.command("model")
@click.argument("path", metavar="FILE", type=FILE)
@click.option("--inputs", type=FILE, help="Run on the arrays in this .npz file.")
@click.option("--random", is_flag=True, help="Run, with random arrays for the inputs not given.")
@dims_option
@click.option("--out", type=FILE, help="Write the outputs to this .npz file.")
@click.option("--profile", is_flag=True, help="Print the time of each op and the slowest nodes.")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
@limit_option
def command(
    path: Path,
    inputs: Path | None,
    random: bool,
    dims: dict[str, int],
    out: Path | None,
    profile: bool,
    device: str,
    max_tensor_bytes: int,
) -> None:
    """Show an ONNX model's inputs, outputs and operators, and whether it can run; or run it."""
    if (out or profile) and not (inputs or random):
        raise click.UsageError("--out and --profile need --inputs or --random.")
    if dims and not random:
        raise click.UsageError("--dim needs --random.")
    model, _ = read_source(path)
    _print_summary(model)
    try:
        with warnings.catch_warnings(record=True) as doubts:
            warnings.simplefilter("always", UserWarning)
            graph = graph_of(model, path, max_tensor_bytes=max_tensor_bytes)
    except OpError:
        click.echo("Can run: no")
        raise
    for doubt in doubts:
        click.echo(f"Warning: {shown(doubt.message)}", err=True)
    click.echo("Can run: yes")
    if not (inputs or random):
        return
    feeds = read_feeds(inputs, model.graph.input) if inputs else {}
    del model
    if random:
        feeds = random_feeds(graph, feeds, dims, max_tensor_bytes)
    session = Session(graph, device=device, max_tensor_bytes=max_tensor_bytes)
    _run(session, feeds, out)
    if profile:
        _print_profile(session.profile(feeds))


def _type(value: onnx.ValueInfoProto) -> str:
    try:
        return describe(spec_of_type(value.type))
    except OpError:
        return "unsupported"


def _print_summary(model: onnx.ModelProto) -> None:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    values = [("input", x.name, _type(x)) for x in graph.input if x.name not in stored]
    values += [("output", y.name, _type(y)) for y in graph.output]
    click.echo(table(("Role", "Name", "Type"), values) + "\n")
    opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    counts = Counter((node.op_type, node.domain or "ai.onnx") for node in all_nodes(graph.node))
    rows = [(op, domain, opsets.get(domain, "none"), n) for (op, domain), n in counts.most_common()]
    click.echo(table(("Operator", "Domain", "Opset", "Nodes"), rows) + "\n")


def _run(session: Session, feeds: dict[str, Any], out: Path | None) -> None:
    start = time.perf_counter()
    results = {name: moved(value, CPU) for name, value in session.run(feeds).items()}
    click.echo(f"Ran in {time.perf_counter() - start:.3f} s, planning included")
    for name, array in flattened(results):
        click.echo(f"{shown(name)}: {describe(spec_of_array(array))}")
    if out:
        write_archive(out, results)
        click.echo(f"Written to {click.format_filename(out)}")


def _print_profile(timings: Sequence[Timing]) -> None:
    total = sum(each.seconds for each in timings)

    def cost(seconds: float) -> tuple[str, str]:
        return f"{seconds * 1e3:.3f}", f"{seconds / (total or 1):.1%}"

    counts = Counter(each.op for each in timings)
    by_op = {op: sum(each.seconds for each in timings if each.op == op) for op in counts}
    ops = [(op, counts[op], *cost(by_op[op])) for op in sorted(by_op, key=lambda op: -by_op[op])]
    click.echo("\n" + table(("Op", "Nodes", "ms", "Share"), ops))
    slowest = sorted(timings, key=lambda each: -each.seconds)[:SLOWEST_NODES]
    nodes = [(each.node, each.op, *cost(each.seconds)) for each in slowest]
    click.echo("\n" + table(("Node", "Op", "ms", "Share"), nodes))
