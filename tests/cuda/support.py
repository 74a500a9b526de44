"""Moves test arrays to the GPU, compares results with the CPU's, and watches what a call does."""

import re
from typing import NamedTuple

import numpy as np

import opsreg
from opsreg.core.dtypes import FLOATS, as_dtype

from .emulation import STATE

TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-20, "float64": 2**-48}

LAYOUTS = {
    "dense": lambda xp, x: x,
    "fortran": lambda xp, x: xp.asfortranarray(x),
    "stepped": lambda xp, x: xp.stack([x, x], axis=-1)[..., 0],
    "reversed": lambda xp, x: xp.flip(xp.flip(x).copy()),
    "offset": lambda xp, x: xp.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape),
}


def normal(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).normal(0, 2, shape)).astype(as_dtype(dtype))


def upload(array, layout="dense"):
    """The same values on the GPU in one of LAYOUTS, made by copying bytes so no kernel is built."""
    import cupy

    if array is None:
        return None
    laid_out = LAYOUTS[layout](np, array) if array.ndim and array.size else array
    owner = laid_out
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    memory = cupy.asarray(owner.ravel(order="K").view(np.uint8)).data
    start = laid_out.ctypes.data - owner.ctypes.data
    return cupy.ndarray(laid_out.shape, laid_out.dtype, memory + start, laid_out.strides)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_close(actual, expected, slack=1):
    """Within a few roundings of the largest expected value."""
    import cupy

    for got, want in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert isinstance(got, cupy.ndarray)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype not in FLOATS:
            np.testing.assert_array_equal(got.get(), want)
            continue
        tolerance, wide = slack * TOLERANCES[want.dtype.name], want.astype(float)
        scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        np.testing.assert_allclose(got.get().astype(float), wide, tolerance, tolerance * scale)


def assert_matches_cpu(op, *arrays, layouts=("dense",), slack=1, kernel="cuda", **attributes):
    """The input at position i gets `layouts[i]`, and any after those the last layout."""
    on_gpu = [upload(a, layouts[min(i, len(layouts) - 1)]) for i, a in enumerate(arrays)]
    expected = opsreg.execute(op, *arrays, kernel="portable", **attributes)
    assert_close(opsreg.execute(op, *on_gpu, kernel=kernel, **attributes), expected, slack)


class Activity(NamedTuple):
    launches: int
    waited: bool
    """Whether it downloaded or synchronised."""


def activity(function):
    """What `function` asks of the current stream once it is warm."""
    import cupy

    function()
    if STATE.installed:
        launches, waits = len(STATE.launches), STATE.waits
        with cupy.cuda.Stream(non_blocking=True) as stream:
            function()
        own = sum(each[2] == stream.ptr for each in STATE.launches[launches:])
        return Activity(own, STATE.waits > waits)
    # A stream that is being captured records its launches, and refuses to be waited for.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            function()
        except (cupy.cuda.runtime.CUDARuntimeError, RuntimeError):
            try:
                stream.end_capture()
            finally:
                return Activity(0, True)  # noqa: B012  (the capture is void either way)
        graph = stream.end_capture()
    return Activity(len(re.findall(r"\bKERNEL\b", graph.debug_dot_str(1))), False)
