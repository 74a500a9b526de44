"""Times `execute`, allocation included, beside PyTorch and ONNX Runtime on the CPU.

Run it as `python -m benchmarks.ops [OP ...]`.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx.parser
import torch
from matplotlib.figure import Figure

import opsreg
from benchmarks.timing import compare, onnx_runtime
from benchmarks.workloads import WORKLOADS, Shape, Workload

SHAPES = [(4, 32, 512), (7, 37, 251), (64, 64, 768), (31, 97, 1001)]


def _as_onnx(body: str, arrays: Sequence[Any], threads: int) -> Callable[[], Any]:
    feeds = dict(zip("abc", arrays, strict=False))
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items())
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float[?,?,?] y) {{ {body} }}")
    return partial(onnx_runtime(model.SerializeToString(), threads).run, None, feeds)


def _first(result: Any) -> Any:
    return np.asarray(result[0] if isinstance(result, tuple | list) else result)


def measure(workload: Workload, shape: Shape, threads: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(each, np.float32) for each in workload.shapes(shape)]
    functions: dict[str, Callable[[], Any]] = {
        "opsreg": partial(opsreg.execute, workload.op, *arrays, **workload.attributes),
        "torch": partial(workload.torch, *(torch.tensor(array) for array in arrays)),
    }
    if workload.onnx:
        functions["onnxruntime"] = _as_onnx(workload.onnx, arrays, threads)
    for function in functions.values():
        np.testing.assert_allclose(_first(functions["opsreg"]()), _first(function()), 1e-4, 1e-5)
    return compare(functions)


def report(workloads: Sequence[Workload], threads: int) -> list[float]:
    """Print a table, and give each op's geometric mean over the shapes."""
    opsreg.set_num_threads(threads)
    torch.set_num_threads(threads)
    print(f"\n{threads} thread(s). Speed-up over the faster peer (µs: opsreg / PyTorch / ORT)\n")
    print(f"| op | {' | '.join('x'.join(map(str, shape)) for shape in SHAPES)} |")
    print("|---" * (1 + len(SHAPES)) + "|")
    speedups = []
    for workload in workloads:
        cells = []
        for shape in SHAPES:
            ours, *peers = measure(workload, shape, threads).values()
            speedups.append(min(peers) / ours)
            micros = " / ".join(f"{seconds * 1e6:.0f}" for seconds in (ours, *peers))
            cells.append(f"{speedups[-1]:.2f} ({micros})")
        print(f"| {workload.op} | {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}, lowest {min(speedups):.2f}")
    return [statistics.geometric_mean(row) for row in np.reshape(speedups, (-1, len(SHAPES)))]


def chart(path: str, ops: Sequence[str], speedups: dict[int, list[float]]) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(speedups)
    for number, (threads, heights) in enumerate(speedups.items()):
        places = np.arange(len(ops)) + (number + 0.5) * width - 0.4
        axes.bar(places, heights, width, label=f"{threads} thread(s)")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(ops)), ops, rotation=35, ha="right")
    axes.set_ylabel("speed-up over the faster peer")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--chart", metavar="FILE", help="draw the result")
    arguments = parser.parse_args()
    chosen = [each for each in WORKLOADS if not arguments.ops or each.op in arguments.ops]
    speedups = {threads: report(chosen, threads) for threads in arguments.threads}
    if arguments.chart:
        chart(arguments.chart, [each.op for each in chosen], speedups)


if __name__ == "__main__":
    main()
