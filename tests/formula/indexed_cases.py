"""Indexed formulas that use each part of the language, with what plain NumPy says they give."""

import numpy as np

from opsreg.formula import cast, sqrt

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(5, 37)).astype("f4")
INDEX = RANDOM.integers(-37, 37, (5, 37))


def picked(program, x, index):
    size = x.shape[1]
    return program.computed(
        index.shape, x.dtype, lambda i, j: x[i, program.index(index[i, j], size)]
    )


def windows(program, x, scale):
    def element(i, j):
        return program.reduce("sum", [3], lambda t: cast(x[i, j + t - 1], "f8")) * scale

    return program.computed(x.shape, x.dtype, element)


def running_maximum(program, x):
    def element(i, j):
        return program.reduce("max", [j + 1], lambda t: x[i, t])

    return program.computed(x.shape, x.dtype, element)


def divided(program, divisor):
    def element(i):
        return (i - 40) // divisor * 100 + (i - 40) % divisor

    return program.computed([90], np.dtype("i8"), element)


def combined(program, x, index):
    sums, least = (program.full(x.shape, x.dtype, start) for start in (0, 9))
    (j,), i = program.axes(x.shape[1]), program.tap(x.shape[0])
    place = i, program.index(index[i, j], x.shape[1])
    program.step(sums.put(place, x[i, j], "sum"), least.put(place, x[i, j], "min"))
    return sums, least


def lower_triangle(program, x):
    y, (i,) = program.full(x.shape, x.dtype), program.axes(x.shape[0])
    j = program.tap(i + 1)
    program.step(y.put([i, j], sqrt(abs(x[i, j]))))
    return y


def _at(ufunc, start):
    totals = np.full(X.shape, start, "f4")
    ufunc.at(totals, (np.arange(5)[:, None], INDEX), X)
    return totals


_PADDED, _STEPS = np.pad(X, [(0, 0), (1, 1)]).astype("f8"), np.arange(-40, 50)
CASES = [
    (picked, [X, INDEX], [np.take_along_axis(X, INDEX, 1)]),
    (windows, [X, np.float64(2)], [2 * (_PADDED[:, 2:] + X + _PADDED[:, :-2])]),
    (running_maximum, [X], [np.maximum.accumulate(X, 1)]),
    (divided, [np.int32(7)], [_STEPS // 7 * 100 + _STEPS % 7]),
    (combined, [X, INDEX], [_at(np.add, 0), _at(np.minimum, 9)]),
    (lower_triangle, [X], [np.tril(np.sqrt(abs(X)))]),
]
