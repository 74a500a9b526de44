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


def report(workloads: Sequence[Workload], threads: int) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    for threads in arguments.threads:
        report([w for w in WORKLOADS if not arguments.ops or w.op in arguments.ops], threads)


if __name__ == "__main__":
    main()
