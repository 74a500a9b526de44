import itertools

import numpy as np
import pytest
from opsreg.kernels.portable import pieces

from tests.autograd import assert_keeps_the_memory_bound, assert_matches_autograd, torch
from tests.draws import Draw


def numbers(x):
    return torch().view_as_complex(x) if x.shape[-1] == 2 else x[..., 0]


@pytest.mark.parametrize(
    ("name", "parts"), [("fft", 1), ("fft", 2), ("ifft", 1), ("ifft", 2), ("rfft", 1), ("irfft", 2)]
)
def test_dft(name, parts, monkeypatch):
    def peer(x, length, axis):
        z = getattr(torch().fft, name)(numbers(x), length and int(length), int(axis))
        return torch().view_as_real(z.resolve_conj()) if z.is_complex() else z[..., None]

    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", 30)
    options = {"inverse": name[0] == "i", "onesided": "r" in name}
    signals = [((5,), 0), ((3, 4), 1), ((2, 5, 3), 1), ((4, 2), 0)]
    for (shape, axis), length in itertools.product(signals, [None, 1, 3, 4, 8, 11]):
        inputs = (*shape, parts), length and np.array(length), np.array(axis)
        assert_matches_autograd("dft", peer, *inputs, **options)


@pytest.mark.parametrize("seed", range(24))
def test_stft(seed, monkeypatch):
    draw = Draw(seed)
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", draw.one_of(60, 2**19))
    step, length = draw.integers(1, 6), draw.integers(1, 9)
    parts = draw.one_of((), (1,), (2,))
    onesided = parts != (2,) and bool(draw.flag())

    def peer(x, _, window, __):
        window = torch().ones(length, dtype=x.dtype) if window is None else window
        signal = numbers(x) if parts else x
        options = {"center": False, "onesided": onesided, "return_complex": True}
        return torch().view_as_real(torch().stft(signal, length, step, None, window, **options).mT)

    inputs = (2, 17, *parts), np.array(step), draw.maybe((length,)), np.array(length)
    assert_matches_autograd("stft", peer, *inputs, onesided=onesided)


@pytest.mark.slow
def test_stft_keeps_the_memory_bound():
    x, window = np.zeros((1, 40_000), np.float16), np.ones(512, np.float16)
    assert_keeps_the_memory_bound("stft", x, np.array(1), window)
