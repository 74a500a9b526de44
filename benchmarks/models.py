"""Times whole models beside ONNX Runtime and OpenVINO.

Run it as `python -m benchmarks.models [MODEL ...]`. It downloads or builds each model once.
"""

import argparse
import importlib
import statistics
import sys
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

import opsreg
from benchmarks.model_zoo import NAMES, Model, model_named
from benchmarks.timing import ROUNDS, compare, onnx_runtime
from opsreg.graph import Session
from opsreg.onnx import load


def measure(name: str, model: Model, threads: int, rounds: int, profile: bool) -> list[float]:
    """Our time over ONNX Runtime's, and over that of the faster of it and OpenVINO."""
    session, peer = Session(load(model.path())), onnx_runtime(model.path(), threads)
    ours, theirs = partial(session.run, model.feeds), partial(peer.run, None, model.feeds)
    for actual, expected in zip(ours().values(), theirs(), strict=True):
        _check(actual, expected, model.tolerance)
    runners = {"opsreg": ours, "peer": theirs, **_openvino(model, threads)}
    own_time, peer_time, *others = compare(runners, rounds, threads).values()
    ratio, third = own_time / peer_time, "".join(f"{each * 1e3:.1f}" for each in others)
    times = f"{own_time * 1e3:.1f} | {peer_time * 1e3:.1f}"
    print(f"| {name} | {times} | {ratio:.2f} | {third} |", flush=True)
    if profile:
        _print_profile(session, model)
    return [ratio, own_time / min([peer_time, *others])]


def _openvino(model: Model, threads: int) -> dict[str, Any]:
    """Its runner, in float32, if it takes the model."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report use
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    try:
        core = importlib.import_module("openvino").Core()
        run = partial(core.compile_model(model.path(), "CPU", options), model.feeds)
        run()
    except RuntimeError as error:
        print(f"OpenVINO refuses the next model: {str(error).strip().splitlines()[-1]}")
        return {}
    return {"openvino": run}


def _check(actual: Any, expected: Any, tolerance: float | None) -> None:
    if isinstance(expected, list):  # a classifier's map for each row
        actual, expected = ([[*row.values()] for row in each] for each in (actual, expected))
    assert np.isfinite(actual).all()
    if tolerance is not None:
        np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())


def _print_profile(session: Session, model: Model) -> None:
    seconds: dict[str, float] = {}
    runs = [session.profile(model.feeds) for _ in range(5)]
    for timings in zip(*runs, strict=True):
        op = timings[0].op
        seconds[op] = seconds.get(op, 0) + min(timing.seconds for timing in timings)
    counts = Counter(timing.op for timing in runs[0])
    print(f"    {sum(seconds.values()) * 1e3:8.2f} ms in {counts.total()} nodes")
    for op in sorted(seconds, key=seconds.__getitem__, reverse=True)[:15]:
        print(f"    {seconds[op] * 1e3:8.2f} ms  {counts[op]:4} x {op}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"among {', '.join(NAMES)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--profile", action="store_true", help="show where opsreg's time goes")
    arguments = parser.parse_args()
    for threads in arguments.threads:
        opsreg.set_num_threads(threads)
        print(f"\n{threads} thread(s)\n")
        print("| model | opsreg, ms | ONNX Runtime, ms | ratio | OpenVINO, ms |")
        print("|---|---|---|---|---|")
        ratios = {
            name: measure(name, model_named(name), threads, arguments.rounds, arguments.profile)
            for name in arguments.models or NAMES
        }
        # scikit-learn's models are so much quicker than the peer that they would hide the rest.
        networks = [pair for name, pair in ratios.items() if not name.startswith("sklearn")]
        peers = "ONNX Runtime", "the faster of it and OpenVINO"
        for peer, column in zip(peers, zip(*networks, strict=True), strict=False):
            print(
                f"\n{len(column)} networks over {peer}: median {statistics.median(column):.2f}, "
                f"geometric mean {statistics.geometric_mean(column):.2f}, worst {max(column):.2f}"
            )


if __name__ == "__main__":
    main()
