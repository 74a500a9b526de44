"""Convolutions and poolings as image and audio models use them."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.opdef import Sample

_CHANNELS = ((16, 32), (3, 8), (8, 16), (17, 9), (32, 24), (1, 4), (64, 16))
_IMAGES = ((1, 14, 14), (2, 9, 17), (1, 16, 16), (1, 7, 35), (3, 8, 8))


def _layer(
    x: tuple[int, ...], outputs: int, kernel: tuple[int, ...], group: int = 1, **attributes: Any
) -> Sample:
    return Sample(x, (outputs, x[1] // group, *kernel), (outputs,), group=group, **attributes)


def _square(size: int, stride: int, padded: int, dilation: int = 1) -> dict[str, Any]:
    pads = (size // 2 * dilation * padded,) * 4
    return {"strides": (stride,) * 2, "dilations": (dilation,) * 2, "pads": pads}


def _usual_convolutions() -> Iterator[Sample]:
    """Every usual window, dense, grouped and depthwise, over channels and images that rotate."""
    windows = [
        *itertools.product((1, 3, 5, 7), (1, 2), (True, False), [1]),
        *((3, 1, True, 2), (3, 2, True, 2), (3, 1, False, 3), (2, 2, False, 1), (4, 2, True, 1)),
    ]
    sizes = zip(itertools.cycle(_CHANNELS), itertools.cycle(_IMAGES), itertools.count())
    for (size, *window), grouping in itertools.product(windows, ("dense", "pairs", "depthwise")):
        (inputs, outputs), (batch, *image), number = next(sizes)
        group = {"dense": 1, "pairs": 2, "depthwise": inputs}[grouping]
        if grouping != "dense":
            inputs, outputs = (2 * inputs, 2 * outputs) if group != inputs else (inputs, inputs)
        weights, bias = (outputs, inputs // group, size, size), (outputs,) if number % 4 else None
        yield Sample((batch, inputs, *image), weights, bias, group=group, **_square(size, *window))


def _convolutions() -> Iterator[Sample]:
    yield from _usual_convolutions()
    same = _square(3, 1, True)
    yield _layer((1, 3, 64, 64), 64, (7, 7), **_square(7, 2, True))  # ResNet's stem
    yield _layer((1, 64, 28, 28), 64, (3, 3), **same)
    yield _layer((2, 64, 15, 15), 128, (3, 3), **_square(3, 2, True))
    yield _layer((1, 264, 7, 7), 136, (3, 3), **same)
    yield _layer((2, 520, 7, 7), 260, (1, 1))
    yield _layer((1, 96, 28, 28), 96, (3, 3), 96, **same)  # MobileNet
    yield _layer((2, 144, 15, 15), 144, (3, 3), 144, **_square(3, 2, True))
    yield _layer((1, 16, 12, 12), 32, (3, 3), 16, **same)
    yield _layer((1, 128, 8, 8), 128, (3, 3), 32, **same)  # ResNeXt
    yield _layer((1, 3, 48, 48), 48, (16, 16), strides=(16, 16))  # ViT's patches
    yield _layer((1, 3, 39, 39), 16, (11, 11), strides=(4, 4), pads=(2,) * 4)
    yield _layer((1, 16, 17, 17), 16, (1, 7), pads=(0, 3, 0, 3))  # Inception
    yield _layer((1, 16, 17, 17), 16, (7, 1), pads=(3, 0, 3, 0))
    yield _layer((1, 8, 16, 16), 8, (3, 3), strides=(2, 2), pads=(0, 0, 1, 1))  # TensorFlow
    yield _layer((1, 8, 16, 15), 8, (3, 3), strides=(2, 2), auto_pad="SAME_UPPER")
    yield _layer((1, 8, 12, 13), 8, (3, 3), strides=(2, 1), dilations=(1, 2), pads=(1, 2, 1, 2))
    yield _layer((1, 8, 9, 9), 8, (1, 1), pads=(1,) * 4)
    yield _layer((1, 1, 4000), 32, (10,), strides=(5,))  # wav2vec
    yield _layer((1, 80, 300), 48, (3,), pads=(1, 1))  # Whisper
    yield _layer((2, 32, 200), 32, (7,), dilations=(3,), pads=(9, 9))  # HiFi-GAN
    yield _layer((1, 32, 100), 32, (31,), 32, pads=(15, 15))  # Conformer
    yield _layer((1, 8, 6, 9, 10), 16, (3, 3, 3), pads=(1,) * 6)
    yield _layer((2, 8, 258, 258), 8, (3, 3), **same)


def _transposed() -> Iterator[Sample]:
    sizes = zip(itertools.cycle(_CHANNELS), itertools.cycle(_IMAGES))
    windows = ((2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 1, 1, 0), (1, 1, 0, 0), (5, 3, 2, 2))
    for (size, stride, pad, extra), group in itertools.product(windows, (1, 2, 8)):
        (inputs, outputs), (batch, *image) = next(sizes)
        inputs, outputs = (1, 1) if group == 8 else (inputs, outputs)
        x, weights = (batch, inputs * group, *image), (inputs * group, outputs, size, size)
        bias = (outputs * group,)
        window: Any = {"strides": (stride,) * 2, "pads": (pad,) * 4}
        yield Sample(x, weights, bias, group=group, output_padding=(extra,) * 2, **window)
    yield Sample((1, 64, 50), (64, 32, 16), (32,), strides=(8,), pads=(4, 4))  # HiFi-GAN
    yield Sample((1, 8, 9, 9), (8, 8, 3, 3), None, strides=(2, 2), dilations=(2, 2))
    yield Sample((1, 8, 4, 5, 6), (8, 4, 2, 2, 2), None, strides=(2, 2, 2))


def _with_codes(scaled: bool) -> Iterator[Sample]:
    rng = np.random.default_rng(0)
    for each in itertools.islice(_convolutions(), 0, 70, 2):
        x, weights = (rng.integers(0, 256, shape).astype(np.uint8) for shape in each.inputs[:2])
        zeros = np.array(131, np.uint8), np.zeros((), np.int8)
        if not scaled:
            yield Sample(x, weights.view(np.int8), *zeros, **each.attributes)
            continue
        scales = rng.uniform(0.5, 2, len(weights)) / 256 / np.sqrt(weights[0].size)
        bias = rng.integers(-9999, 9999, len(weights), np.int32)
        x_part, z_part = (x, np.array(0.25), zeros[0]), (np.array(0.125), np.array(120, np.uint8))
        weights_part = weights.view(np.int8), scales, zeros[1]
        yield Sample(*x_part, *weights_part, *z_part, bias, **each.attributes)


def _poolings(*options: dict[str, Any]) -> Iterator[Sample]:
    unpadded = [(size, stride, False) for size, stride in ((2, 2), (3, 2), (2, 1), (3, 3), (7, 1))]
    windows = [*unpadded, (3, 2, True), (3, 1, True), (5, 1, True)]
    images = ((1, 16, 16, 16), (2, 3, 15, 17), (1, 9, 8, 70))
    for (size, *window), image, option in itertools.product(windows, images, options):
        yield Sample(image, kernel_shape=(size, size), **_square(size, *window), **option)
    yield Sample((1, 64, 7, 7), kernel_shape=(7, 7))
    yield Sample((1, 8, 20, 20), kernel_shape=(13, 13), pads=(6,) * 4)  # YOLO's pyramid
    yield Sample((1, 8, 16, 16), kernel_shape=(3, 3), strides=(2, 2), pads=(0, 0, 1, 1))
    yield Sample((1, 8, 15, 16), kernel_shape=(3, 3), strides=(2, 2), auto_pad="SAME_UPPER")
    yield Sample((1, 8, 12, 12), kernel_shape=(3, 3), dilations=(2, 2), pads=(1,) * 4)
    yield Sample((2, 8, 9, 40), kernel_shape=(2, 1), strides=(2, 1))
    yield Sample((2, 16, 301), kernel_shape=(2,), strides=(2,))
    yield Sample((1, 4, 6, 9, 10), kernel_shape=(2, 2, 2), strides=(2, 2, 2))
    yield Sample((2, 8, 258, 258), kernel_shape=(3, 3), strides=(2, 2), pads=(1,) * 4)


def _whole_images() -> Iterator[Sample]:
    return map(Sample, [(1, 512, 7, 7), (2, 96, 14, 14), (2, 9, 56, 56)])


def _resizings() -> Iterator[Sample]:
    ways = itertools.product(("nearest", "linear", "cubic"), ("half_pixel", "align_corners"))
    for mode, coordinates in [*ways, ("nearest", "asymmetric")]:
        options = {"mode": mode, "coordinates": coordinates, "nearest_mode": "floor"}
        for sizes in ((32, 34), (8, 9), (37, 23)):
            yield Sample((1, 9, 16, 17), np.array([1, 9, *sizes]), None, None, **options)


_ROUNDINGS = {"ceil_mode": False}, {"ceil_mode": True}

CALLS: dict[str, Callable[[], Iterator[Sample]]] = {
    "conv": _convolutions,
    "conv_transpose": _transposed,
    "conv_integer": partial(_with_codes, scaled=False),
    "quantized_conv": partial(_with_codes, scaled=True),
    **dict.fromkeys(("max_pool", "max_pool_indices", "lp_pool"), partial(_poolings, *_ROUNDINGS)),
    "average_pool": partial(
        _poolings, *_ROUNDINGS, *({**each, "count_include_pad": True} for each in _ROUNDINGS)
    ),
    **dict.fromkeys(("global_max_pool", "global_average_pool"), _whole_images),
    "resize": _resizings,
}
