"""The worst float32 error of each activation's tuned kernel, over the whole normal range.

Run it as `python -m benchmarks.accuracy`. On a GPU, `--cuda --every 1` tries every float32.
The error is in ULP, divided by the condition number where that exceeds 1. The reference is the
portable kernel in float64, which uses the maths library and none of the tuned approximations.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import opsreg
from opsreg.core.kernel import Device

FIRST_NORMAL, INFINITY = 0x0080_0000, 0x7F80_0000
BATCH = 2**25
NUDGE = 2.0**-30


def calls() -> Iterator[tuple[str, dict[str, Any]]]:
    for op in opsreg.list_ops():
        if op.family in ("activations", "rectifiers") and op.formula and len(op.inputs) == 1:
            variants = [{each.name: choice} for each in op.attributes for choice in each.choices]
            yield from ((op.name, attributes) for attributes in variants or [{}])


def errors(xp: Any, x: Any, op: str, attributes: dict[str, Any], kernel: str) -> Any:
    reference = partial(opsreg.execute, op, kernel="portable", **attributes)
    wide = x.astype(np.float64)
    exact = reference(wide)
    condition = xp.abs(reference(wide * (1 - NUDGE)) / exact - 1) / NUDGE
    ulp = xp.exp2(xp.floor(xp.log2(xp.maximum(xp.abs(exact), 2.0**-126))) - 23)
    actual = opsreg.execute(op, x, kernel=kernel, **attributes)
    # Compared as bits, since CuPy's own kernels flush subnormal numbers to zero.
    bits = actual.view(np.int32)
    subnormal = xp.where(bits < 0, -(2.0**-149), 2.0**-149) * (bits & 0x7F_FFFF)
    widened = xp.where(bits & INFINITY == 0, subnormal, actual.astype(np.float64))
    widened = xp.clip(widened, -(2.0**128), 2.0**128)  # infinity is the float after the largest
    error = xp.abs(widened - exact) / ulp / xp.fmax(condition, 1)
    overflows_alike = xp.isinf(actual) & (actual == exact.astype(np.float32))
    return xp.where(overflows_alike, 0, xp.where(xp.isnan(error), np.inf, error))


def worst(device: Device, every: int, op: str, attributes: dict[str, Any]) -> tuple[float, float]:
    xp, found = device.xp, []
    for start in range(FIRST_NORMAL, INFINITY, BATCH * every):
        bits = xp.arange(start, min(start + BATCH * every, INFINITY), every, dtype=np.uint32)
        for x in (bits.view(np.float32), -bits.view(np.float32)):
            error = errors(xp, x, op, attributes, device.kind)
            found.append((float(error.max()), float(x[error.argmax()])))
    return max(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--every", type=int, default=257, help="try every Nth float32")
    arguments = parser.parse_args()
    device = Device("cuda" if arguments.cuda else "cpu")
    np.seterr(all="ignore")
    print("| op | worst error | at |\n|---|---|---|")
    for op, attributes in calls():
        error, x = worst(device, arguments.every, op, attributes)
        print(f"| {' '.join([op, *attributes.values()])} | {error:.2f} | {x:.8g} |", flush=True)


if __name__ == "__main__":
    main()
