"""Drawing and choosing boxes. Both go box by box, on the host."""

import math
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, compute_dtype

from ..support import in_float64, portable


def _outline(image: Array, corners: list[float], colour: Array) -> None:
    if not all(map(math.isfinite, corners)):
        return
    top, left, bottom, right = map(int, corners)
    if top > bottom or left > right or bottom < 0 or right < 0:
        return
    for row in (top, bottom):
        if 0 <= row < image.shape[0]:
            image[row, max(left, 0) : right + 1] = colour
    for column in (left, right):
        if 0 <= column < image.shape[1]:
            image[max(top, 0) : bottom + 1, column] = colour


@portable()
def draw_boxes(xp: Any, x: Array, boxes: Array, colours: Array) -> Array:
    y, colours = x.copy(), colours[:, : x.shape[3]].astype(x.dtype)
    last = xp.asarray([x.shape[1] - 1, x.shape[2] - 1] * 2, compute_dtype(boxes.dtype))
    for image, own in zip(y, (boxes.astype(last.dtype) * last).tolist(), strict=True):
        for number, corners in enumerate(own):
            _outline(image, corners, colours[number % len(colours)])
    return y


@portable()
def suppress_overlapping(
    xp: Any,
    overlaps: Array,
    scores: Array,
    *,
    limit: int | None,
    threshold: float,
    least_score: float,
) -> Array:
    scores = in_float64(scores)
    order = np.argsort(-scores, kind="stable")
    waiting, chosen = order[scores[order] > least_score], list[int]()
    while waiting.size and len(chosen) != limit:
        chosen.append(waiting[0])
        waiting = waiting[1:][~(overlaps[waiting[1:], waiting[0]] > threshold)]
    return np.array(chosen, np.int64)
