"""Times opsreg on a GPU beside PyTorch eager.

Run it as `python -m benchmarks.gpu {catalogue,formulas,models} [WORD ...]`. A time is that of calls
made back to back until the device has finished them, so the host's share counts where it is longer.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import cupy
import numpy as np
import torch

import opsreg
from benchmarks import everyday_calls
from benchmarks.catalogue import both_calls, chosen_by, label, several
from benchmarks.eager_models import eager_twin
from benchmarks.model_zoo import NAMES, Model, model_named
from benchmarks.workloads import WORKLOADS, Shape, Workload

SHAPES = [(256, 256, 1024), (251, 257, 1001)]
DTYPES = ["float32", "float16", "bfloat16"]
CALLS, ROUNDS = 10, 7
HEADER = "| | speed-up | opsreg, µs | PyTorch, µs |\n|---|--:|--:|--:|"


def compare(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Seconds a call: the median over rounds, in each of which every function has a warm turn."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            function()
            cupy.cuda.Device().synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                function()
            cupy.cuda.Device().synchronize()
            times[name].append((time.perf_counter() - start) / CALLS)
    return {name: statistics.median(each) for name, each in times.items()}


def _row(name: str, times: Mapping[str, float]) -> str:
    ours, theirs = times["opsreg"], times.get("torch")
    if theirs is None:
        return f"| {name} | | {ours * 1e6:.0f} | |"
    return f"| {name} | {theirs / ours:.2f} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} |"


def catalogue(workloads: Sequence[everyday_calls.Workload], torch_device: str) -> Iterator[str]:
    yield HEADER
    speedups = []
    for workload in workloads:
        times = compare(both_calls(workload, cupy.asarray, torch_device))
        speedups.append(times["torch"] / times["opsreg"])
        yield _row(label(workload), times)
    median, lowest = statistics.median(speedups), min(speedups)
    yield f"\n{len(speedups)} calls: median {median:.2f}, lowest {lowest:.2f}"


def model_row(name: str, model: Model, torch_device: str) -> str:
    """The results are first seen to be those of the CPU."""
    session = opsreg.Session(model.path())
    feeds = {key: cupy.asarray(x) for key, x in model.feeds.items()}
    for got, expected in zip(*(session.run(x).values() for x in (feeds, model.feeds)), strict=True):
        if model.tolerance is not None and isinstance(got, cupy.ndarray):
            error = model.tolerance * abs(expected).max()
            np.testing.assert_allclose(got.get(), expected, 0, error, err_msg=name)
    calls: dict[str, Callable[[], object]] = {"opsreg": partial(session.run, feeds)}
    if twin := eager_twin(name, model.feeds, torch_device):
        calls["torch"] = twin
    return _row(name, compare(calls))


def models(names: Sequence[str], torch_device: str) -> Iterator[str]:
    yield HEADER
    for name in names:
        yield model_row(name, model_named(name), torch_device)


def _bandwidth(workload: Workload, shape: Shape, dtype: str) -> str:
    kind = getattr(torch, dtype)
    tensors = [torch.randn(each, device="cuda").to(kind) for each in workload.shapes(shape)]
    tensors[0][tensors[0] == 0] = 1  # at a kink, the two libraries take different slopes
    arrays = [cupy.from_dlpack(tensor) for tensor in tensors]
    target = torch.empty_like(tensors[0])
    ours = partial(opsreg.execute, workload.op, *arrays, **workload.attributes)
    theirs = partial(workload.torch, *tensors)
    tolerance = 64 * torch.finfo(kind).eps
    torch.testing.assert_close(
        torch.from_dlpack(several(ours())[0]), several(theirs())[0], rtol=tolerance, atol=tolerance
    )
    times = compare({"opsreg": ours, "torch": theirs, "copy": partial(target.copy_, tensors[0])})
    streams = 1 + workload.shapes(shape).count(shape)
    bandwidth = streams / 2 * times["copy"] / times["opsreg"]
    speedup = times["torch"] / times["opsreg"]
    return f"{bandwidth:.0%}, {speedup:.2f} ({times['opsreg'] * 1e6:.0f})"


def formulas(ops: Sequence[str]) -> Iterator[str]:
    columns = [(shape, dtype) for dtype in DTYPES for shape in SHAPES]
    titles = " | ".join(f"{dtype} {'x'.join(map(str, shape))}" for shape, dtype in columns)
    yield "Share of a copy's bandwidth, speed-up over PyTorch (opsreg's µs)\n"
    yield f"| op | {titles} |\n{'|---' * (1 + len(columns))}|"
    for workload in WORKLOADS:
        if not ops or workload.op in ops:
            cells = " | ".join(_bandwidth(workload, *column) for column in columns)
            yield f"| {workload.op} | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["catalogue", "formulas", "models"])
    parser.add_argument("words", nargs="*", help="time only the ops, areas or models named")
    arguments = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # as in PyTorch's products, and in opsreg
    tables = {
        "catalogue": catalogue(chosen_by(arguments.words), "cuda"),
        "formulas": formulas(arguments.words),
        "models": models(arguments.words or NAMES, "cuda"),
    }
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    for line in tables[arguments.table]:
        print(line, flush=True)


if __name__ == "__main__":
    main()
