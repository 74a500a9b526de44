"""Times everyday calls from the whole catalogue beside PyTorch eager on the CPU.

Run it as `python -m benchmarks.catalogue [WORD ...]`. A gradient is timed against PyTorch's
backward pass alone, with all that its forward pass saved. Ours starts again from the inputs.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import opsreg
from benchmarks.everyday_calls import WORKLOADS, Random, Workload
from benchmarks.timing import ROUNDS, compare


def label(workload: Workload) -> str:
    first = next(_as_random(x) for x in workload.inputs if not isinstance(x, np.ndarray))
    along = "".join(
        f" {k}={v}"
        for k, v in workload.attributes.items()
        if k in ("axis", "axes", "mode", "group", "causal")
    )
    shape = "x".join(map(str, first.shape))
    return f"{workload.op}{'_bp' * workload.is_gradient} {first.dtype} {shape}{along}"


def _as_random(given: Any) -> Random:
    return given if isinstance(given, Random) else Random(given)


def several(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]


def _dense(function: Callable[[], Any]) -> list[Any]:
    """A view is no result: `execute` never gives one."""
    return [each.contiguous() for each in several(function())]


def our_call(workload: Workload, place: Callable[[Any], Any] = np.asarray) -> "partial[Any]":
    """`place` puts a drawn array on the device."""
    random = np.random.default_rng(0)
    arrays = [
        x if isinstance(x, np.ndarray) else place(_as_random(x).drawn(random))
        for x in workload.inputs
    ]
    forward = partial(opsreg.execute, workload.op, *arrays, **workload.attributes)
    if not workload.is_gradient:
        return forward
    gradient = opsreg.get_op(f"{workload.op}_bp")
    y, *others = several(forward())
    later = gradient.inputs[len(gradient.inputs) - gradient.upstream + 1 :]
    upstream = [Random(y.shape, y.dtype.name).drawn(random)] + [
        np.zeros(z.shape, z.dtype)
        for z, part in zip(others, later, strict=False)
        if not part.optional
    ]
    arrays += map(place, upstream)
    return partial(opsreg.execute, gradient.name, *arrays, **workload.attributes)


def on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def both_calls(
    workload: Workload, place: Callable[[Any], Any] = np.asarray, torch_device: str = "cpu"
) -> dict[str, Callable[[], Any]]:
    """They are first seen to agree."""
    ours = our_call(workload, place)
    tensors = [torch.tensor(on_host(x), device=torch_device) for x in ours.args[1:]]
    pairs = zip(tensors, workload.inputs, strict=False)
    drawn = [tensor for tensor, given in pairs if not isinstance(given, np.ndarray)]
    theirs = partial(workload.torch, *drawn)
    if workload.is_gradient:
        wrt = [each.requires_grad_() for each in drawn if each.is_floating_point()]
        upstream = tensors[len(workload.inputs)]
        theirs = partial(torch.autograd.grad, theirs(), wrt, upstream, retain_graph=True)
    for got, expected in zip(map(on_host, several(ours())), _dense(theirs), strict=False):
        error = 2e-3 if got.dtype == np.float16 else 1e-4 if got.dtype.kind == "f" else 0
        scale = float(abs(got.astype(float)).max())
        np.testing.assert_allclose(
            got, expected.cpu(), error, error * scale, err_msg=label(workload)
        )
    return {"opsreg": ours, "torch": partial(_dense, theirs)}


def chosen_by(words: Sequence[str]) -> list[Workload]:
    starts = tuple(words or [""])
    return [each for each in WORKLOADS if label(each).startswith(starts) or each.area in starts]


def speedup(workload: Workload, threads: int, rounds: int) -> float:
    calls = both_calls(workload)
    ours, theirs = compare(calls, rounds, threads).values()
    print(
        f"| {label(workload)} | {theirs / ours:.2f} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} |",
        flush=True,
    )
    return theirs / ours


def report(workloads: Sequence[Workload], threads: int, rounds: int) -> list[float]:
    opsreg.set_num_threads(threads)
    torch.set_num_threads(threads)
    print(f"\n{threads} thread(s)\n")
    print("| call | speed-up | opsreg, µs | PyTorch, µs |\n|---|--:|--:|--:|")
    speedups = [speedup(workload, threads, rounds) for workload in workloads]
    pairs = list(zip(speedups, workloads, strict=True))
    for area in dict.fromkeys(workload.area for workload in workloads):
        own = [ratio for ratio, workload in pairs if workload.area == area]
        print(
            f"{area}: {len(own)} calls, median {statistics.median(own):.2f}, lowest {min(own):.2f}"
        )
    slowest = workloads[speedups.index(min(speedups))]
    print(
        f"{len(speedups)} calls: median {statistics.median(speedups):.2f}, "
        f"geometric mean {statistics.geometric_mean(speedups):.2f}, "
        f"{sum(ratio < 1 for ratio in speedups)} below 1, "
        f"lowest {min(speedups):.2f} ({label(slowest)})"
    )
    return speedups


def chart(path: str, workloads: Sequence[Workload], speedups: dict[int, list[float]]) -> None:
    areas = list(dict.fromkeys(workload.area for workload in workloads))
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for number, (threads, ratios) in enumerate(speedups.items()):
        shift = 0.3 * (number - (len(speedups) - 1) / 2)
        rows = [areas.index(workload.area) + shift for workload in workloads]
        mean = statistics.geometric_mean(ratios)
        axes.scatter(ratios, rows, 18, alpha=0.7, label=f"{threads} thread(s), mean {mean:.2f}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(areas)), areas)
    axes.invert_yaxis()
    axes.set_xlabel(f"speed-up over PyTorch eager, one dot for each of {len(workloads)} calls")
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the ops or areas that start so")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--chart", metavar="FILE", help="draw the result")
    arguments = parser.parse_args()
    chosen = chosen_by(arguments.words)
    speedups = {n: report(chosen, n, arguments.rounds) for n in arguments.threads}
    if arguments.chart:
        chart(arguments.chart, chosen, speedups)


if __name__ == "__main__":
    main()
