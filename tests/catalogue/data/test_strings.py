import numpy as np
import pytest

from opsreg import OpError, execute
from tests.moving import draws
from tests.onnx.support import one_node, run_onnxruntime


def text(draw, shape, letters="ab -"):
    words = [draw.rng.choice(list(letters), draw.between(0, 6)) for _ in np.ndindex(*shape)]
    return np.array(["".join(word) for word in words], object).reshape(shape)


def test_concat_matches_onnxruntime():
    for draw in draws():
        shape = draw.shape(0, 2, least=1)
        draw.compare("StringConcat", text(draw, shape), text(draw, shape[1:], "é日"), opset=20)


def test_split_matches_onnxruntime():
    for draw in draws():
        x = "a" + text(draw, draw.shape(1, 2, least=1)) + "b"
        options = {"delimiter": draw.choice(None, "-", "a-"), "maxsplit": draw.choice(None, 0, 2)}
        draw.compare("StringSplit", x, opset=20, outputs=2, **options)


def test_stop_words_are_dropped_before_the_case_changes():
    x = np.array([["Über", "über", "Maß"]], object)
    options = {"stopwords": ["über"], "case": "upper"}
    assert execute("string_normalize", x, **options).tolist() == [["MASS"]]
    assert execute("string_normalize", x, case_sensitive=True, **options).tolist() == [
        ["ÜBER", "MASS"]
    ]
    assert execute("string_normalize", x[:, :2], **options).tolist() == [[""]]


SUBJECTS = np.array(
    ["", "a", "A", "é", "É", "7", "٣", " ", "\v", "a\n", "a.b", "a b", "]", "[", "&", "-", "$"],
    object,
)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w",
        r"\W",
        r"\d",
        r"\D",
        r"\s",
        r"\S",
        r"[\w]",
        r"[^\W\d]",
        r"[\D]",
        r"[[:alpha:]]",
        r"[[:^alpha:]]",
        r"[[:space:][:punct:]]",
        r"\pL",
        r"\p{Lu}",
        r"\PL",
        r"\p{^N}",
        r"[\p{Nd}a]",
        r"(?i)é",
        r"a$\n?",
        r"(?m)a$\n",
        r"a\z",
        r"\Qa.b\E",
        r"\Q$",
        r"[]a]",
        r"[^]]",
        r"[[&&]",
        r"[a-]",
        r"[$]",
        r"\x{e9}",
        r"\x41",
        r"\101",
        r"(?<n>a)",
        r"(?P<n>a)|7",
        r"\b.+",
        r".\b.",
        r"(?s)a.",
        r"[\]\-]",
        r"a{0,1}",
        r"(?i:a)",
        r"\p{Latin}",
        r"a(?i)\.B",
        r"(?U)a+",
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    model = one_node("RegexFullMatch", SUBJECTS, opset=20, pattern=pattern)
    (expected,) = run_onnxruntime(model, SUBJECTS)
    assert execute("regex_full_match", SUBJECTS, pattern=pattern).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "pattern", [r"(a)\1", "(?=a)a", "(?<!a)", "[a", r"\p{Nope}", r"\x{110000}"]
)
def test_a_pattern_outside_re2_is_refused(pattern):
    with pytest.raises(OpError, match="pattern_valid"):
        execute("regex_full_match", SUBJECTS, pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "subject", "matches"),
    [
        (r"\u00e9\U0001F600", "é😀", True),
        (r"\\u00e9\Q\u00e9\E", r"\u00e9\u00e9", True),
        (r"\pL{1,1000}", "é" * 999, True),
        (".", "\ud800", True),
        ("a.b", "a\0b", True),
        ("(a+)+b", "a" * 200, False),  # backtracking would never end
    ],
    ids=["code points", "quoted", "long repeat", "surrogate", "nul", "nested repeats"],
)
def test_unusual_patterns_and_text(pattern, subject, matches):
    assert execute("regex_full_match", np.array([subject], object), pattern=pattern) == [matches]


def test_objects_that_are_not_strings_are_refused():
    with pytest.raises(OpError, match="y: expected strings, got an element of type bytes"):
        execute("string_concat", np.array(["a"], object), np.array([b"a"], object))


def test_tfidf_matches_onnxruntime():
    for draw in draws():
        x = draw.array([*draw.shape(0, 1, least=1), draw.between(1, 9)], "int64", object, spread=1)
        grams = [np.unique(draw.array([5, n], "int64", spread=1), axis=0) for n in (1, 2, 3)]
        pool, count = np.concatenate(grams, axis=None), sum(map(len, grams))
        shortest = draw.between(1, 3)
        draw.compare(
            "TfIdfVectorizer",
            x,
            opset=9,
            mode=draw.choice("TF", "IDF", "TFIDF"),
            min_gram_length=shortest,
            max_gram_length=draw.between(shortest, 3),
            max_skip_count=draw.between(0, 3),
            ngram_counts=[0, grams[0].size, grams[0].size + grams[1].size],
            ngram_indexes=list(range(count)),
            weights=draw.rng.random(count).tolist(),
            pool_strings=pool.astype(str).tolist() if x.dtype.hasobject else None,
            pool_int64s=None if x.dtype.hasobject else pool.tolist(),
        )


def test_a_weight_belongs_to_its_place_in_the_pool():
    pool = {"pool_ints": (7, 8), "ngram_indexes": (2, 0), "weights": (0.5, 4)}
    assert execute("tfidf_vectorize", [7, 8, 7, 7], mode="tfidf", **pool).tolist() == [4, 0, 1.5]
