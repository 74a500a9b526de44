"""Random numbers. A seed's stream is NumPy's, drawn on the CPU. Any other is drawn in place."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.draws import fresh_key
from opsreg.core.dtypes import BOOL, FLOAT64, FLOATS, Array, DType, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel

from ...common import draws
from ...common.indexed import Backend, run_indexed
from ..conversion import converted, decoded
from ..indexed import interpreted
from ..pieces import fitting, pieces
from ..support import in_float64

_OPS = ("random_uniform", "random_normal", "bernoulli", "multinomial")
_DROPOUTS = ("dropout", "dropout_bp", "_dropout_bp")


def seeded_generator(seed: int) -> Any:
    """NumPy promises never to change RandomState's stream."""
    return np.random.RandomState(seed % 2**32)


def _seeded(
    shape: Sequence[int], dtype: DType, seed: int, draw: Callable[[Any, int], Array]
) -> Array:
    """Filled by `draw(generator, count)` a piece at a time, since draws are float64."""
    y, generator = np.empty(math.prod(shape), dtype), seeded_generator(seed)
    for some in pieces(y.size, fitting(np, 1)):
        y[some] = draw(generator, some.stop - some.start)
    return y.reshape(shape)


def _dropped_share(ratio: Array | None, training: Array | None) -> float:
    if training is not None and not training.item():
        return 0.0
    return 0.5 if ratio is None else float(ratio.astype(FLOAT64).item())


class Draws:
    """The kernels of one backend on one device. Each is named after its op."""

    def __init__(self, backend: Backend, device: Device) -> None:
        self._xp, self._run = device.xp, partial(run_indexed, backend, device)

    @classmethod
    def register(cls, name: str, devices: tuple[str, ...], backend: Backend) -> None:
        def bind(call: Call, device: Device) -> Runner | None:
            method = getattr(cls(backend, device), call.op.name)
            return function_kernel(name, method, rounds=True).bind(call, device)

        for op in _OPS + _DROPOUTS:
            builtin_kernel(op, Kernel(name, devices, bind, returns_views=True))

    def _unseeded(self, formula: Any, shape: Sequence[int], dtype: DType, *numbers: float) -> Array:
        operands = fresh_key(), *map(np.float64, numbers)
        return self._run(formula, *operands, size=math.prod(shape), dtype=dtype)[0].reshape(shape)

    def random_uniform(
        self, shape: Array, *, low: float, high: float, dtype: DType, seed: int | None
    ) -> Array:
        if seed is None:
            return self._unseeded(draws.uniform, shape.tolist(), dtype, low, high)

        def draw(generator: Any, count: int) -> Array:
            u = generator.random(count)
            y = converted(np, low * (1 - u) + high * u, dtype)
            return np.where(in_float64(y) < high, y, np.asarray(low).astype(dtype))

        return _seeded(shape.tolist(), dtype, seed, draw)

    def random_normal(
        self, shape: Array, *, mean: float, scale: float, dtype: DType, seed: int | None
    ) -> Array:
        if seed is None:
            return self._unseeded(draws.normal, shape.tolist(), dtype, mean, scale)
        return _seeded(shape.tolist(), dtype, seed, lambda rng, n: rng.normal(mean, scale, n))

    def bernoulli(self, p: Array, *, dtype: DType | None, seed: int | None) -> Array:
        xp, flat = self._xp, p.reshape(-1)
        if seed is None:
            (y,) = self._run(draws.bernoulli, fresh_key(), flat, dtype=dtype or p.dtype)
            return y.reshape(p.shape)
        y, generator = xp.empty(p.size, bool), seeded_generator(seed)
        for some in pieces(p.size, fitting(xp, 1)):
            y[some] = xp.asarray(generator.random(some.stop - some.start)) < in_float64(flat[some])
        return y.reshape(p.shape)

    def multinomial(
        self, logits: Array, *, sample_size: int, dtype: DType, seed: int | None
    ) -> Array:
        xp, generator = self._xp, None if seed is None else seeded_generator(seed)
        y = xp.empty((len(logits), sample_size), dtype)
        for rows in pieces(len(logits), fitting(xp, logits.shape[1] + sample_size)):
            totals = _cumulative_odds(xp, logits[rows])
            # Only a lone row is cut further, so the draws come in the order of y's elements.
            for some in pieces(sample_size, fitting(xp, 1)):
                part = y[rows, some]
                if generator is None:
                    shares = self._unseeded(draws.uniform, part.shape, FLOAT64, 0, 1)
                else:
                    shares = xp.asarray(generator.random(part.shape))
                self._run(draws.classes, totals, shares, dtype=dtype, outs=[part])
        return y

    def seeded_mask(self, size: int, dropped: float, seed: int) -> Array:
        return _seeded([size], BOOL, seed, lambda rng, count: rng.random(count) >= dropped)

    def _masked(self, x: Array, mask: Array, dropped: float, dtype: DType) -> Array:
        if not dropped and x.dtype == dtype:
            return x
        xp, flat = self._xp, decoded(self._xp, x.reshape(-1))
        stored = dtype if dtype in FLOATS else compute_dtype(flat.dtype)
        divisor = compute_dtype(flat.dtype, stored).type(1 - dropped)
        (y,) = self._run(draws.masked, flat, xp.asarray(mask).reshape(-1), divisor, dtype=stored)
        return converted(xp, y, dtype).reshape(x.shape)

    def dropout(
        self, x: Array, ratio: Array | None, training: Array | None, *, seed: int | None
    ) -> tuple[Array, Array]:
        xp, dropped = self._xp, _dropped_share(ratio, training)
        if not dropped or not x.size:
            return x, xp.ones(x.shape, bool)
        if seed is not None:
            mask = xp.asarray(self.seeded_mask(x.size, dropped, seed))
            return self._masked(x, mask, dropped, x.dtype), mask.reshape(x.shape)
        flat = decoded(xp, x.reshape(-1))
        threshold, divisor = np.uint32(dropped * 2**32), compute_dtype(flat.dtype).type(1 - dropped)
        y, mask = self._run(draws.dropped, flat, fresh_key(), threshold, divisor)
        return converted(xp, y, x.dtype).reshape(x.shape), mask.reshape(x.shape)

    def _dropout_bp(
        self, x: Array, ratio: Array | None, training: Array | None, mask: Array, g: Array, **_: Any
    ) -> Array:
        dtype = x.dtype if x.dtype in FLOATS else g.dtype
        return self._masked(g, mask, _dropped_share(ratio, training), dtype)

    def dropout_bp(
        self, x: Array, ratio: Array | None, training: Array | None, g: Array, *, seed: int | None
    ) -> Array:
        if not (dropped := _dropped_share(ratio, training)) or not x.size:
            return g
        if seed is None:
            raise Mismatch("seed", "the forward call's, to draw the same mask again", None)
        return self._dropout_bp(x, ratio, training, self.seeded_mask(x.size, dropped, seed), g)


def _cumulative_odds(xp: Any, logits: Array) -> Array:
    odds = logits.astype(FLOAT64)
    peaks = odds.max(axis=1, keepdims=True)
    if not xp.isfinite(peaks).all():
        raise Mismatch("logits", "a finite largest number in each row", "NaN or infinity")
    odds -= peaks
    return xp.cumsum(xp.exp(odds, out=odds), axis=1, out=odds)


Draws.register(PORTABLE, ("cpu", "cuda"), interpreted)
