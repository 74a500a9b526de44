"""Ops on text, which is Python's `str` in arrays of objects. They run on the CPU alone."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from opsreg.core.attributes import once_per_table
from opsreg.core.dtypes import FLOAT32, INTEGERS, STRINGS, Array
from opsreg.core.rules import constraint
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("strings")

_TEXT = Input("x", STRINGS)


def _text(*strings: object) -> Array:
    return np.array(strings, object)


family.declare(
    "string_concat",
    "Each string of x followed by that of y. They broadcast.",
    inputs=[_TEXT, Input("y", STRINGS)],
    outputs=[Output("z", STRINGS)],
    shapes={"x": "*#shape", "y": "*#shape", "z": "*shape"},
    cpu_only=True,
    samples=[Sample(_text(["a"], ["é"]), _text("", "bc"))],
)

family.declare(
    "string_split",
    "The parts of each string along a new last axis, padded with empty strings, and their count.",
    inputs=[_TEXT],
    outputs=[Output("parts", STRINGS), Output("counts", ["int64"])],
    attributes=[
        Attribute("delimiter", "str", "", "If it is empty, any run of white space."),
        Attribute("max_splits", "int", -1, "If it is negative, there is no limit."),
    ],
    shapes={"x": "*shape", "parts": "*shape _", "counts": "*shape"},
    cpu_only=True,
    samples=[
        Sample(_text(" a  b ", "", "c")),
        Sample(_text(["a--b-c"], ["d"]), delimiter="-", max_splits=2),
    ],
)


family.declare(
    "string_normalize",
    """The words of x that are not stop words, in the given case. If none is left, one empty string.

    Case follows Unicode's rules, whatever the locale.
    """,
    inputs=[_TEXT],
    outputs=[Output("y", STRINGS)],
    attributes=[
        Attribute("stopwords", "strs", ()),
        Attribute("case_sensitive", "bool", False, "Whether case matters in finding stop words."),
        Attribute("case", "str", "none", choices=["none", "lower", "upper"]),
    ],
    shapes={"x": ["words", "1 words"], "y": "... _"},
    infer=lambda x: TensorSpec((*x.shape[:-1], None), x.dtype),
    cpu_only=True,
    samples=[
        Sample(_text("The", "Öl", "the"), stopwords=["the"], case="lower"),
        Sample(_text(["The", "the"]), stopwords=["the"], case_sensitive=True, case="upper"),
        Sample(_text("a"), stopwords=["A"]),
    ],
)

_CODE_POINT = re.compile(r"\\Q.*?(?:\\E|\Z)|\\u([0-9A-Fa-f]{4})|\\U([0-9A-Fa-f]{8})|\\.", re.DOTALL)


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@lru_cache(maxsize=64)
def compile_re2(pattern: str) -> Any:
    """The pattern, for matching against `utf8(text)`."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.max_mem = 2**26  # the default is too little for a long repeat of a Unicode class
    spelt = _CODE_POINT.sub(lambda m: rf"\x{{{m[1] or m[2]}}}" if m.lastindex else m[0], pattern)
    try:
        return re2.compile(utf8(spelt), options)
    except re2.error as error:
        problem = error.args[0].decode(errors="replace")
        raise Mismatch("pattern", "a regular expression", f"{pattern!r}: {problem}") from None


family.declare(
    "regex_full_match",
    r"""Whether the whole of each string matches a pattern in RE2's syntax, in linear time.

    A code point may also be written as in Python, such as `\u00e9`.
    """,
    inputs=[_TEXT],
    outputs=[Output("y", ["bool"])],
    attributes=[Attribute("pattern", "str")],
    constraints=[constraint("pattern_valid", "pattern is valid RE2.", ["pattern"], compile_re2)],
    shapes={"x": "*shape", "y": "*shape"},
    cpu_only=True,
    samples=[
        Sample(_text("ab1", "ab", "1"), pattern=r"[[:alpha:]]+\d"),
        Sample(_text("a"), pattern="(a", violates="pattern_valid"),
    ],
)


def tokens_match_pool(
    x: TensorSpec, pool_ints: tuple[int, ...], pool_strings: tuple[str, ...]
) -> None:
    """The one pool that is given has tokens of the kind in x."""
    name, pool = ("pool_ints", pool_ints) if x.dtype in STRINGS else ("pool_strings", pool_strings)
    if pool:
        raise Mismatch(name, f"none, since x has dtype {x.dtype}", f"{len(pool)} tokens")


@once_per_table
def pool_is_indexed(
    pool_ints: tuple[int, ...],
    pool_strings: tuple[str, ...],
    ngram_starts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    weights: tuple[float, ...],
) -> None:
    """ngram_starts cuts the pool into whole n-grams, and each has an index and perhaps a weight."""
    edges = (*ngram_starts, len(pool_ints or pool_strings))
    spans = [(end - start, n) for n, (start, end) in enumerate(pairwise(edges), 1)]
    if edges[0] < 0 or any(span < 0 or span % n for span, n in spans):
        raise Mismatch("ngram_starts", f"whole n-grams in {edges[-1]} tokens", ngram_starts)
    count = sum(span // n for span, n in spans)
    if len(ngram_indexes) != count or min(ngram_indexes, default=0) < 0:
        actual = f"{len(ngram_indexes)}, the least being {min(ngram_indexes, default=None)}"
        raise Mismatch("ngram_indexes", f"{count} indices of 0 or more", actual)
    if weights and len(weights) != count:
        raise Mismatch("weights", f"{count}, one for each n-gram", len(weights))


def lengths_valid(min_length: int, max_length: int) -> None:
    """1 <= min_length <= max_length."""
    if not 1 <= min_length <= max_length:
        raise Mismatch("min_length", f"from 1 to max_length, which is {max_length}", min_length)


@once_per_table
def _feature_count(ngram_indexes: tuple[int, ...]) -> int:
    return max(ngram_indexes, default=-1) + 1


def _features(x: TensorSpec, ngram_indexes: tuple[int, ...]) -> TensorSpec:
    return TensorSpec((*x.shape[:-1], _feature_count(ngram_indexes=ngram_indexes)), FLOAT32)


def _tfidf_sample(x: object, violates: str | None = None, **changes: object) -> Sample:
    pool = {"pool_ints": (1, 2, 1, 2, 2, 1), "ngram_starts": (0, 2), "ngram_indexes": (0, 1, 4, 2)}
    return Sample(x, violates=violates, **{**pool, "max_length": 2, **changes})


_TOKENS = np.array([[1, 2, 1, 2], [2, 3, 1, 1]])

family.declare(
    "tfidf_vectorize",
    """Counts the n-grams of a pool in each row of tokens.

    The mode "tf" gives the counts, "idf" the weight of each n-gram that occurs, and "tfidf" the
    counts times the weights.
    """,
    inputs=[Input("x", INTEGERS + STRINGS)],
    outputs=[Output("y", ["float32"])],
    attributes=[
        Attribute("pool_ints", "ints", (), "The tokens of every 1-gram, then every 2-gram ..."),
        Attribute("pool_strings", "strs", (), "The same, for text."),
        Attribute("ngram_starts", "ints", (0,), "Where the n-grams of each length start in it."),
        Attribute("ngram_indexes", "ints", doc="The output column of each n-gram."),
        Attribute("weights", "floats", (), "One for each n-gram, or all 1."),
        Attribute("min_length", "int", 1),
        Attribute("max_length", "int", 1),
        Attribute("max_skip", "int", 0, "An n-gram's tokens may lie evenly up to this far apart."),
        Attribute("mode", "str", "tf", choices=["tf", "idf", "tfidf"]),
    ],
    shapes={"x": ["tokens", "rows tokens"], "y": ["rows _", "_"]},
    ranges={"max_skip": "[0, inf)"},
    constraints=[tokens_match_pool, pool_is_indexed, lengths_valid],
    infer=_features,
    cpu_only=True,
    samples=[
        _tfidf_sample(_TOKENS),
        _tfidf_sample((2, 9), max_skip=2),
        _tfidf_sample(_TOKENS, mode="tfidf", weights=(0.5, 1, 2, 4), max_skip=1, min_length=2),
        Sample(_text("a", "b", "a"), pool_strings=["a", "c"], ngram_indexes=(1, 0), mode="idf"),
        _tfidf_sample(_text("a"), "tokens_match_pool"),
        _tfidf_sample(_TOKENS, "pool_is_indexed", ngram_starts=(0, 1)),
        _tfidf_sample(_TOKENS, "lengths_valid", min_length=3),
    ],
)
