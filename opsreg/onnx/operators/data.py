"""ONNX's operators on text, and its random ones."""

from typing import Any

import numpy as np

from opsreg.core.draws import keyed
from opsreg.core.registry import BUILTINS, lookup
from opsreg.graph.ir import Key
from opsreg.onnx.converters import OnnxNode, Spelt, converts, maps
from opsreg.onnx.forms import OpNode, exports

maps("RandomUniform", "random_uniform")
maps("RandomNormal", "random_normal")
maps("Bernoulli", "bernoulli")
maps("Multinomial", "multinomial")
maps("Dropout", "dropout", since=7, scalars=True)


def _draw(node: OnnxNode, op: str, /, *inputs: Any, seed: Any = None, **attributes: Any) -> Any:
    """A seed starts a stream, which goes on from one run or iteration to the next."""
    if seed is None:
        return node.emit(op, *inputs, **attributes)
    # Most of ONNX's seeds are floats. One that is not whole stands for its bits.
    seed = int(seed if float(seed).is_integer() else np.float32(seed).view(np.uint32))
    (key,) = node.draft.construct(Key(stream=node.label), [])
    return node.emit(keyed(lookup(BUILTINS, op)), key, *inputs, seed=seed, **attributes)


@converts("RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike")
def distribution(node: OnnxNode) -> Any:
    op = "random_uniform" if "Uniform" in node.op_type else "random_normal"
    like, attributes = node.input(0), dict(node.attributes)
    if like is None:
        return _draw(node, op, node.constant(attributes.pop("shape"), "int64"), **attributes)
    attributes["dtype"] = like.dtype if node["dtype"] is None else node["dtype"]
    return _draw(node, op, node.emit("shape_of", like), **attributes)


@exports("random_uniform", "random_normal")
def export_distribution(node: OpNode) -> Any:
    op_type = "RandomUniformLike" if node.op.name == "random_uniform" else "RandomNormalLike"
    like = node.onnx("ConstantOfShape", node.vector(node.inputs[0]))
    return node.onnx(op_type, like, **node.attributes)


@converts("Bernoulli", "Multinomial")
def draw(node: OnnxNode) -> Any:
    return _draw(node, node.op_type.lower(), *node.inputs, **node.attributes)


@converts("Dropout", since=7)
def dropout(node: OnnxNode) -> Any:
    x, training = node.inputs[0], node.input(2)
    if training is not None and not (training.is_constant and not training.contents.any()):
        return _draw(node, "dropout", *node.inputs, seed=node["seed"])
    if not node.wants(1):
        return [x]
    mask = node.emit("broadcast_to", np.array(True), node.emit("shape_of", x))
    return x, mask if node.opset >= 10 else node.emit("cast", mask, dtype=x.dtype)


maps("StringConcat", "string_concat")
maps("StringSplit", "string_split", max_splits="maxsplit")
maps("RegexFullMatch", "regex_full_match", pattern=Spelt("pattern", {None: "", "": ""}))
maps(
    "StringNormalizer",
    "string_normalize",
    case_sensitive="is_case_sensitive",
    case=Spelt("case_change_action", {"NONE": "none", "LOWER": "lower", "UPPER": "upper"}),
)
maps(
    "TfIdfVectorizer",
    "tfidf_vectorize",
    pool_ints="pool_int64s",
    ngram_starts="ngram_counts",
    min_length="min_gram_length",
    max_length="max_gram_length",
    max_skip="max_skip_count",
    mode=Spelt("mode", {"TF": "tf", "IDF": "idf", "TFIDF": "tfidf"}),
)


@exports("string_split")
def export_string_split(node: OpNode) -> Any:
    limit = None if node["max_splits"] < 0 else node["max_splits"]
    return node.mapped(delimiter=node["delimiter"] or None, max_splits=limit)


@exports("_checked_classes")
def export_classes(node: OpNode) -> Any:
    (labels,) = node.inputs
    if node["ignore_index"] is not None:
        is_ignored = node.emit("equals", labels, np.array(node["ignore_index"], np.int64))
        labels = node.emit("select", is_ignored, np.array(-1, np.int64), labels)
    return node.emit("cast", labels, dtype="int32")


@exports("ensure")
def export_check(node: OpNode) -> Any:
    """ONNX has no way to raise an error, so the data passes unchecked."""
    return node.inputs[0]
