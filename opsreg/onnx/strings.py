"""ONNX's operators on text."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts, maps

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
