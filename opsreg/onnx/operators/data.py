"""ONNX's operators on text, and its random ones."""

from typing import Any

import numpy as np

from opsreg.onnx.converters import OnnxNode, converts, maps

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


@converts("RegexFullMatch")
def regex_full_match(node: OnnxNode) -> Any:
    return node.emit("regex_full_match", *node.inputs, pattern=node.get("pattern", ""))


@converts("StringNormalizer")
def string_normalizer(node: OnnxNode) -> Any:
    return node.emit(
        "string_normalize",
        *node.inputs,
        stopwords=node["stopwords"],
        case_sensitive=node["is_case_sensitive"],
        case=node["case_change_action"].lower(),
    )


@converts("TfIdfVectorizer")
def tfidf_vectorizer(node: OnnxNode) -> Any:
    return node.emit(
        "tfidf_vectorize",
        *node.inputs,
        pool_ints=node["pool_int64s"],
        pool_strings=node["pool_strings"],
        ngram_starts=node["ngram_counts"],
        ngram_indexes=node["ngram_indexes"],
        weights=node["weights"],
        min_length=node["min_gram_length"],
        max_length=node["max_gram_length"],
        max_skip=node["max_skip_count"],
        mode=node["mode"].lower(),
    )
