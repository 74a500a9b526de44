"""Counts what warm calls ask of a GPU, on the host emulation. It needs no GPU, and claims no speed.

Run it as `python -m benchmarks.gpu_counts {catalogue,samples,models,host} [WORD ...]`:

catalogue  the everyday calls of `benchmarks.catalogue`
samples    the costliest of each op's samples
models     the models of `benchmarks.models`
host       the host's time for a token of SmolLM2, through the emulation's own Python

Kernels are not run, so a call that depends on what they give may take another course, or fail.
Small calls, such as the samples, can be counted with `--run`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import opsreg
from benchmarks import built_models
from benchmarks.model_zoo import NAMES, model_named
from tests.cuda import emulation
from tests.cuda.emulation.costs import cost_of, only_counting
from tests.sample_calls import calls

Calls = Iterator[Callable[[], object]]
Rows = dict[str, Calls]
"""A row's calls are made ready only when it is counted."""
TOKENS = 24


def catalogue(cupy: Any, words: Sequence[str]) -> Rows:
    from benchmarks.catalogue import chosen_by, label, our_call  # which is slow to import

    return {
        f"{at}. {label(workload)}": map(our_call, [workload], [cupy.asarray])
        for at, workload in enumerate(chosen_by(words), 1)
    }


def samples(cupy: Any, words: Sequence[str]) -> Rows:
    def runs(op: Any) -> Calls:
        for arrays, attributes in calls(op, "float32"):
            pairs = zip(op.input_slots(len(arrays)), arrays, strict=True)
            placed = [x if part.host or x is None else cupy.asarray(x) for part, x in pairs]
            yield partial(opsreg.execute, op, *placed, **attributes)

    chosen = (op for op in opsreg.list_ops() if op.name.startswith(tuple(words or [""])))
    return {op.name: runs(op) for op in chosen if not op.cpu_only}


def models(cupy: Any, words: Sequence[str]) -> Rows:
    def runs(name: str) -> Calls:
        model = model_named(name)
        feeds = {key: cupy.asarray(x) for key, x in model.feeds.items()}
        yield partial(opsreg.Session(model.path()).run, feeds)

    return {name: runs(name) for name in words or NAMES}


def print_counts(rows: Rows, lists_kernels: bool) -> None:
    print("| host-emulated | launches | waits | uploads | scratch, MB |\n|---|--:|--:|--:|--:|")
    for name, runs in rows.items():
        try:
            cost = max(map(cost_of, runs), key=lambda cost: cost.launches + cost.waits)
        except (Exception, emulation.NotModelled) as error:
            print(f"| {name} | not counted: {str(error)[:80]} | | | |", flush=True)
            continue
        cells = name, cost.launches, cost.waits, cost.uploads, round(cost.scratch / 1e6, 1)
        kernels = ", ".join(f"{count} {kernel}" for kernel, count in cost.kernels.most_common(6))
        print(f"| {' | '.join(map(str, cells))} |", kernels * lists_kernels, flush=True)


def _python_calls(run: Callable[[], object]) -> int:
    """Those of the emulation are left out."""
    files: list[str] = []

    def note(frame: Any, event: str, _: object) -> None:
        if event == "call":
            files.append(frame.f_code.co_filename)

    sys.setprofile(note)
    run()
    sys.setprofile(None)
    return sum("emulation" not in name for name in files)


def print_host_time(cupy: Any) -> None:
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)  # as on a GPU
    session = opsreg.Session(built_models.smollm2()[0])
    for title, lengths in (("at one length", [32] * TOKENS), ("growing", range(33, 33 + TOKENS))):
        runs = [
            partial(
                session.run,
                {k: cupy.asarray(x) for k, x in built_models.smollm2(past=n)[1].items()},
            )
            for n in lengths
        ]
        times = []
        for run in runs[:-1]:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        first, count = len(emulation.STATE.launches), _python_calls(runs[-1])
        launches = len(emulation.STATE.launches) - first
        milliseconds = statistics.median(times) * 1e3
        print(f"cache {title}: {milliseconds:.1f} ms, {launches} launches, {count} Python calls")


def main() -> None:
    tables = {"catalogue": catalogue, "samples": samples, "models": models}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=[*tables, "host"])
    parser.add_argument("words", nargs="*", help="count only the ops, areas or models named")
    parser.add_argument("--kernels", action="store_true", help="name the commonest launches")
    parser.add_argument("--run", action="store_true", help="run the kernels, which is slow")
    arguments = parser.parse_args()
    emulation.pytest_configure(None)
    import cupy

    with only_counting():
        emulation.STATE.runs_kernels = arguments.run
        if arguments.table == "host":
            print_host_time(cupy)
        else:
            print_counts(tables[arguments.table](cupy, arguments.words), arguments.kernels)


if __name__ == "__main__":
    main()
