"""Text, handled one string at a time by Python."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from opsreg.catalogue.data.strings import compile_re2, utf8
from opsreg.core.attributes import once_per_table
from opsreg.core.dtypes import Array
from opsreg.core.limits import require_size, require_text_size

from ..support import Sizes, output_shape, planned, portable, strings_in

Gram = tuple[int | str, ...]
Pool = dict[Gram, list[tuple[int, float]]]
"""The output column and the weight of each place that an n-gram has in the pool."""


@portable()
def string_concat(xp: Any, x: Array, y: Array) -> Array:
    count = np.broadcast(x, y).size
    totals = [(sum(map(len, strings_in(a, name))), a.size) for a, name in ((x, "x"), (y, "y"))]
    require_text_size(sum(total * count // size for total, size in totals if size))
    return np.add(x, y)


@portable()
def string_split(xp: Any, x: Array, *, delimiter: str, max_splits: int) -> tuple[Array, Array]:
    texts = strings_in(x, "x")
    parts = {text: text.split(delimiter or None, max_splits) for text in dict.fromkeys(texts)}
    counts = [len(parts[text]) for text in texts]
    width = max(counts, default=0)
    require_size((*x.shape, width), x.dtype)
    padded = np.full((x.size, width), "", object)
    for row, text, count in zip(padded, texts, counts, strict=True):
        row[:count] = parts[text]
    return padded.reshape(*x.shape, width), np.reshape(counts, x.shape)


@portable()
def string_normalize(
    xp: Any, x: Array, *, stopwords: Sequence[str], case_sensitive: bool, case: str
) -> Array:
    fold = str if case_sensitive else str.lower
    change = {"lower": str.lower, "upper": str.upper}.get(case, str)
    dropped = set(map(fold, stopwords))
    words = strings_in(x, "x")
    # Equal words share one string, so that many references to a long one are not each copied.
    changed = {word: change(word) for word in dict.fromkeys(words) if fold(word) not in dropped}
    kept = [changed[word] for word in words if word in changed]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@portable()
def regex_full_match(xp: Any, x: Array, *, pattern: str) -> Array:
    matches = map(compile_re2(pattern).fullmatch, map(utf8, strings_in(x, "x")))
    return np.reshape([match is not None for match in matches], x.shape)


@once_per_table
def _pool(
    pool_ints: Gram,
    pool_strings: Gram,
    ngram_starts: Sizes,
    ngram_indexes: Sizes,
    weights: Sequence[float],
    mode: str,
) -> Pool:
    tokens = pool_ints or pool_strings
    spans = enumerate(pairwise((*ngram_starts, len(tokens))), 1)
    grams = [tokens[at : at + n] for n, span in spans for at in range(*span, n)]
    scales = weights if weights and mode != "tf" else [1.0] * len(grams)
    pool: Pool = defaultdict(list)
    for gram, column, scale in zip(grams, ngram_indexes, scales, strict=True):
        pool[gram].append((column, scale))
    return pool


def _ngrams(row: Gram, lengths: Iterable[int], max_skip: int) -> Iterator[Gram]:
    for n in lengths:
        # A single token has no gap, so it counts once whatever the skip.
        widest = 1 if n == 1 else min(max_skip + 1, (len(row) - 1) // (n - 1))
        for step in range(1, widest + 1):
            yield from zip(*(row[place * step :] for place in range(n)), strict=False)


@planned(pool=_pool, shape=output_shape)
def tfidf_vectorize(
    xp: Any,
    x: Array,
    *,
    pool: Pool,
    ngram_starts: Sizes,
    min_length: int,
    max_length: int,
    max_skip: int,
    mode: str,
    shape: Sizes,
) -> Array:
    if x.dtype.hasobject:
        strings_in(x, "x")
    lengths = range(min_length, min(max_length, len(ngram_starts)) + 1)
    y = np.zeros(shape, np.float32)
    for row, features in zip(np.atleast_2d(x), np.atleast_2d(y), strict=True):
        sums: dict[int, float] = defaultdict(float)
        known = filter(pool.__contains__, _ngrams(row.tolist(), lengths, max_skip))
        for gram, count in Counter(known).items():
            for column, weight in pool[gram]:
                sums[column] += weight if mode == "idf" else weight * count
        features[list(sums)] = list(sums.values())
    return y
