"""ONNX's operators on text, and its random ones."""

from typing import Any

import numpy as np

from opsreg.onnx.converters import OnnxNode, converts, maps
from opsreg.onnx.forms import OpNode, exports, exports_as

_DISTRIBUTIONS = {
    "RandomUniform": ("random_uniform", ("low", "high")),
    "RandomNormal": ("random_normal", ("mean", "scale")),
}


def _seed(node: OnnxNode) -> int | None:
    """Most of ONNX's seeds are floats. One that is not whole stands for its bits."""
    seed = node["seed"]
    if seed is None:
        return None
    return int(seed if float(seed).is_integer() else np.float32(seed).view(np.uint32))


@converts(*_DISTRIBUTIONS, *(f"{op_type}Like" for op_type in _DISTRIBUTIONS))
def distribution(node: OnnxNode) -> Any:
    op, parameters = _DISTRIBUTIONS[node.op_type.removesuffix("Like")]
    like = node.input(0)
    return node.emit(
        op,
        node.constant(node["shape"], "int64") if like is None else node.emit("shape_of", like),
        dtype=like.dtype if node["dtype"] is None else node["dtype"],
        seed=_seed(node),
        **{name: node[name] for name in parameters},
    )


@exports("random_uniform", "RandomUniform")
@exports("random_normal", "RandomNormal")
def export_distribution(node: OpNode) -> Any:
    op_type = "RandomUniform" if node.op.name == "random_uniform" else "RandomNormal"
    like = node.onnx("ConstantOfShape", node.vector(node.inputs[0]))
    return node.onnx(f"{op_type}Like", like, **node.attributes)


exports_as("bernoulli", "Bernoulli", dtype="dtype", seed="seed")
exports_as("multinomial", "Multinomial", sample_size="sample_size", dtype="dtype", seed="seed")


@exports("dropout", "Dropout")
def export_dropout(node: OpNode) -> Any:
    x, *switches = node.inputs
    return node.onnx("Dropout", x, *map(node.scalar, switches), outputs=2, seed=node["seed"])


@converts("Bernoulli")
def bernoulli(node: OnnxNode) -> Any:
    return node.emit("bernoulli", *node.inputs, dtype=node["dtype"], seed=_seed(node))


@converts("Multinomial")
def multinomial(node: OnnxNode) -> Any:
    size, dtype = node["sample_size"], node["dtype"]
    return node.emit("multinomial", *node.inputs, sample_size=size, dtype=dtype, seed=_seed(node))


@converts("Dropout", since=7)
def dropout(node: OnnxNode) -> Any:
    x, training = node.inputs[0], node.input(2)
    if training is not None and not (training.is_constant and not training.contents.any()):
        return node.emit("dropout", *node.inputs, seed=_seed(node))
    if not node.wants(1):
        return [x]
    mask = node.emit("broadcast_to", np.array(True), node.emit("shape_of", x))
    return x, mask if node.opset >= 10 else node.emit("cast", mask, dtype=x.dtype)


maps("StringConcat", "string_concat")
maps("StringSplit", "string_split", delimiter="delimiter", max_splits="maxsplit")


@exports("string_split", "StringSplit")
def export_string_split(node: OpNode) -> Any:
    limit = None if node["max_splits"] < 0 else node["max_splits"]
    options = {"delimiter": node["delimiter"] or None, "maxsplit": limit}
    return node.onnx("StringSplit", *node.inputs, outputs=2, **options)


@converts("RegexFullMatch")
def regex_full_match(node: OnnxNode) -> Any:
    return node.emit("regex_full_match", *node.inputs, pattern=node.get("pattern", ""))


exports_as("regex_full_match", "RegexFullMatch", pattern="pattern")


@exports("string_normalize", "StringNormalizer")
def export_string_normalize(node: OpNode) -> Any:
    return node.onnx(
        "StringNormalizer",
        *node.inputs,
        stopwords=node["stopwords"],
        is_case_sensitive=node["case_sensitive"],
        case_change_action=node["case"].upper(),
    )


@converts("StringNormalizer")
def string_normalizer(node: OnnxNode) -> Any:
    return node.emit(
        "string_normalize",
        *node.inputs,
        stopwords=node["stopwords"],
        case_sensitive=node["is_case_sensitive"],
        case=node["case_change_action"].lower(),
    )


_NGRAMS = {
    "pool_ints": "pool_int64s",
    "pool_strings": "pool_strings",
    "ngram_starts": "ngram_counts",
    "ngram_indexes": "ngram_indexes",
    "weights": "weights",
    "min_length": "min_gram_length",
    "max_length": "max_gram_length",
    "max_skip": "max_skip_count",
}


@converts("TfIdfVectorizer")
def tfidf_vectorizer(node: OnnxNode) -> Any:
    ngrams = {ours: node[theirs] for ours, theirs in _NGRAMS.items()}
    return node.emit("tfidf_vectorize", *node.inputs, mode=node["mode"].lower(), **ngrams)


@exports("tfidf_vectorize", "TfIdfVectorizer")
def export_tfidf(node: OpNode) -> Any:
    ngrams = {theirs: node[ours] for ours, theirs in _NGRAMS.items()}
    return node.onnx("TfIdfVectorizer", *node.inputs, mode=node["mode"].upper(), **ngrams)
