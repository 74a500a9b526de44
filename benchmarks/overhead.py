"""What a call costs beside its arithmetic: checks, start-up, compilation and memory.

Run it as `python -m benchmarks.overhead`.
"""

import tempfile
import tracemalloc
from collections.abc import Callable

import numpy as np
import torch

import opsreg
from benchmarks.timing import compare, process_seconds

FIRST_CALL = "import numpy, opsreg; opsreg.execute({!r}, numpy.ones({}, 'float32'))"
FIRST_TORCH_CALL = "import torch; torch.ops.aten.leaky_relu(torch.ones(16))"


def small_call() -> None:
    x = np.linspace(-1, 1, 16, dtype=np.float32)
    tensor = torch.tensor(x)
    ours, theirs = compare(
        {
            "opsreg": lambda: opsreg.execute("lrelu", x, alpha=0.2),
            "torch": lambda: torch.ops.aten.leaky_relu(tensor, 0.2),
        },
        rounds=25,
    ).values()
    print(f"lrelu on 16 elements: {ours * 1e6:.2f} µs, {ours / theirs:.2f} of torch.ops' time")


def new_process() -> None:
    ours = process_seconds(FIRST_CALL.format("lrelu", 16))
    ratio = ours / process_seconds(FIRST_TORCH_CALL)
    print(f"new process, first small call: {ours:.2f} s, {ratio:.2f} of PyTorch's time")
    large = FIRST_CALL.format("gelu", 65536)
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = process_seconds(large), process_seconds(large, cache)
    print(f"new process, first compiled call: {cold:.2f} s cold, {warm:.2f} s from the disk cache")


def _peak_bytes(function: Callable[[], object]) -> int:
    function()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def memory() -> None:
    x = np.linspace(-4, 4, 3_000_000, dtype=np.float32)
    beyond = _peak_bytes(lambda: opsreg.execute("gelu", x)) - x.nbytes
    in_place = _peak_bytes(lambda: opsreg.execute("tanh", x, out=x))
    print(f"memory for 3 million elements: the output and {beyond} B; in place {in_place} B")


if __name__ == "__main__":
    small_call()
    new_process()
    memory()
