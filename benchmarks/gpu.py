"""Times `execute` on a GPU beside PyTorch eager and a device-to-device copy.

Run it as `python -m benchmarks.gpu [OP ...]`.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cupy
import torch

import opsreg
from benchmarks.workloads import WORKLOADS, Shape, Workload

SHAPES = [(256, 256, 1024), (251, 257, 1001)]
CALLS, ROUNDS = 10, 7


def compare(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Seconds a call by the device's clock: the median over rounds of back-to-back calls."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    for _ in range(ROUNDS):
        for name, function in functions.items():
            function()  # keeps the device busy while the first timed call is made
            start.record()
            for _ in range(CALLS):
                function()
            end.record()
            end.synchronize()
            times[name].append(cupy.cuda.get_elapsed_time(start, end) / 1000 / CALLS)
    return {name: statistics.median(each) for name, each in times.items()}


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def measure(workload: Workload, shape: Shape, dtype: str) -> str:
    kind = getattr(torch, dtype)
    tensors = [torch.randn(each, device="cuda").to(kind) for each in workload.shapes(shape)]
    tensors[0][tensors[0] == 0] = 1  # at a kink, the two libraries take different slopes
    arrays = [cupy.from_dlpack(tensor) for tensor in tensors]
    target = torch.empty_like(tensors[0])
    ours = partial(opsreg.execute, workload.op, *arrays, **workload.attributes)
    theirs = partial(workload.torch, *tensors)
    tolerance = 64 * torch.finfo(kind).eps
    torch.testing.assert_close(
        torch.from_dlpack(_first(ours())), _first(theirs()), rtol=tolerance, atol=tolerance
    )
    times = compare({"opsreg": ours, "torch": theirs, "copy": partial(target.copy_, tensors[0])})
    streams = 1 + workload.shapes(shape).count(shape)
    bandwidth = streams / 2 * times["copy"] / times["opsreg"]
    speedup = times["torch"] / times["opsreg"]
    return f"{bandwidth:.0%}, {speedup:.2f} ({times['opsreg'] * 1e6:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    arguments = parser.parse_args()
    columns = [(shape, dtype) for dtype in arguments.dtypes for shape in SHAPES]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print("Share of the copy's bandwidth, speed-up over PyTorch (opsreg's µs)\n")
    print("| op |", " | ".join(f"{d} {'x'.join(map(str, shape))}" for shape, d in columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    for workload in WORKLOADS:
        if not arguments.ops or workload.op in arguments.ops:
            cells = " | ".join(measure(workload, *column) for column in columns)
            print(f"| {workload.op} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
