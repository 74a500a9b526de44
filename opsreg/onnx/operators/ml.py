"""The operators of ai.onnx.ml that prepare features, and those on maps."""

from typing import Any

import attrs
import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, Array
from opsreg.core.errors import Mismatch
from opsreg.core.rules import differ
from opsreg.graph.constructs.maps import CAST_DTYPES, CastMap, DictVectorizer, ZipMap
from opsreg.onnx.converters import OnnxNode, Value, converts, maps
from opsreg.onnx.forms import OpNode, exports

DOMAIN = "ai.onnx.ml"

maps("Binarizer", "binarize", domain=DOMAIN)


@converts("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(node: OnnxNode) -> Any:
    """A vector is taken for one row of features."""
    x, indices = node.inputs
    indices = ops.ensure(indices, indices >= 0, argument="Y", expected="0 or more")
    return ops.gather(x, indices.reshape([1, -1] if x.rank == 1 else [-1]), axis=-1)


def _labels(node: OnnxNode, role: str) -> Array:
    """The one attribute that holds a LabelEncoder's keys or values."""
    dtypes = {"tensor": None, "strings": object, "int64s": np.int64, "floats": np.float32}
    given = [kind for kind in dtypes if node[f"{role}_{kind}"] is not None]
    if len(given) != 1:
        raise Mismatch(f"{role}_*", "exactly one attribute", len(given))
    return np.array(node[f"{role}_{given[0]}"], dtypes[given[0]])


@converts("LabelEncoder", "CategoryMapper", domain=DOMAIN)
def label_encoder(node: OnnxNode) -> Any:
    (x,) = node.inputs
    if node.op_type == "LabelEncoder" and node.opset >= 2:
        keys, values = _labels(node, "keys"), _labels(node, "values")
    else:  # between names and numbers, in the direction that the input's dtype gives
        names = np.array(node.get("classes_strings", node.get("cats_strings", ())), object)
        is_listed = node.op_type == "CategoryMapper"
        numbers = np.array(node.get("cats_int64s", ()) if is_listed else range(len(names)), INT64)
        keys, values = (names, numbers) if x.dtype.hasobject else (numbers, names)
    if (default := node["default_tensor"]) is None:
        kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
        default = np.array(node[f"default_{kind}"]).astype(values.dtype)
    return ops.label_encode(x, keys, values, default)


@exports("label_encode", operator="LabelEncoder")
def export_label_encode(node: OpNode) -> Any:
    x, keys, values, default = node.inputs
    tables = {"keys_tensor": keys.contents, "values_tensor": values.contents}
    default = default.contents.reshape(1)
    return node.onnx("LabelEncoder", x, domain=DOMAIN, default_tensor=default, **tables)


def only_list(node: OnnxNode, *names: str) -> Array:
    """The one among these lists of numbers or strings that the node has."""
    given = [node[name] for name in names if node[name]]
    if len(given) != 1:
        raise Mismatch(" and ".join(names), "exactly one attribute", len(given))
    return np.array(given[0], object if isinstance(given[0][0], str) else None)


def listed(node: OnnxNode, name: str, count: int | None = None) -> Array:
    """A list, which may also come as a tensor, to hold doubles."""
    values = np.ravel(node.get(f"{name}_as_tensor", node.get(name, ())))
    if count is not None and len(values) != count:
        raise Mismatch(name, f"{count} values", len(values))
    return values


def as_rows(x: Value) -> Any:
    """A vector is taken for one row of features."""
    if x.rank not in (1, 2):
        raise Mismatch("X", "a matrix or a vector", f"shape {x.shape}")
    return x if x.rank == 2 else x[None]


def real(x: Value) -> Any:
    """In a float dtype that holds it."""
    return x if x.dtype == FLOAT32 else as_dtype_of(x, FLOAT64)


@converts("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(node: OnnxNode) -> Any:
    (x,), categories = node.inputs, only_list(node, "cats_int64s", "cats_strings")
    places = np.arange(len(categories))
    keys = x if x.dtype.hasobject else as_dtype_of(x, INT64)
    found = ops.label_encode(keys, categories, places, np.int64(-1))
    if x.dtype in FLOATS:  # the cast takes NaN to 0, and saturates
        found = ops.select(abs(x) < 2.0**63, found, -1)
    if not node["zeros"]:
        found = ops.ensure(found, found >= 0, argument="X", expected="known categories")
    return (found[..., None] == places).astype(FLOAT32)


def _by_feature(name: str, values: Any, x: Value) -> Array:
    """One value for all features, or one for each."""
    if len(values) != 1 and (not len(values) or not x.rank or differ(x.shape[-1], len(values))):
        raise Mismatch(name, f"1 value, or one for each feature of shape {x.shape}", len(values))
    return np.array(values[0] if len(values) == 1 else values, x.dtype)


@converts("Scaler", domain=DOMAIN)
def scaler(node: OnnxNode) -> Any:
    x = real(*node.inputs)
    offset = _by_feature("offset", node["offset"] or [0], x)
    scale = _by_feature("scale", node["scale"] or [1], x)
    return as_dtype_of((x - offset) * scale, FLOAT32)


@converts("Imputer", domain=DOMAIN)
def imputer(node: OnnxNode) -> Any:
    (x,) = node.inputs
    kind = "float" if x.dtype in FLOATS else "int64"
    name, replaced = f"imputed_value_{kind}s", node[f"replaced_value_{kind}"]
    missing = ops.isnan(x) if np.isnan(replaced) else x == replaced
    return ops.select(missing, _by_feature(name, node.get(name, ()), x), x)


@converts("Normalizer", domain=DOMAIN)
def normalizer(node: OnnxNode) -> Any:
    """MAX divides by the largest magnitude, as scikit-learn does."""
    reductions = {"MAX": "reduce_max", "L1": "reduce_sum", "L2": "reduce_norm2"}
    x = real(*node.inputs)
    norm = node.emit(reductions[node.one_of("norm", reductions)], abs(x), axes=(-1,), keepdims=True)
    return as_dtype_of(ops.select(norm == 0, x, x / norm), FLOAT32)


@converts("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(node: OnnxNode) -> Any:
    """Each input is cut, or padded with zeros, to its stated width."""
    widths = node.get("inputdimensions", ())
    if len(widths) != len(node.inputs) or min(widths) < 0:
        raise Mismatch("inputdimensions", f"{len(node.inputs)} sizes", widths)
    parts = []
    for x, width in zip(node.inputs, widths, strict=True):
        rows = ops.flatten_2d(as_dtype_of(x, FLOAT32), axis=int(x.rank > 1))
        if rows.shape[1] != width:
            rows = ops.pad(rows, (0, 0, 0, width))[:, :width]
        parts.append(rows)
    return ops.concat(*parts, axis=1)


@converts("ZipMap", "DictVectorizer", domain=DOMAIN)
def with_keys(node: OnnxNode) -> Any:
    kind: Any = ZipMap if node.op_type == "ZipMap" else DictVectorizer
    names = [field.name for field in attrs.fields(kind)]
    only_list(node, *names)
    return node.draft.construct(kind(*(node.get(name, ()) for name in names)), node.inputs)


@converts("CastMap", domain=DOMAIN)
def cast_map(node: OnnxNode) -> Any:
    if node["max_map"] < 0:
        raise Mismatch("max_map", "0 or more", node["max_map"])
    forms = node.one_of("cast_to", CAST_DTYPES), node.one_of("map_form", ("DENSE", "SPARSE"))
    return node.draft.construct(CastMap(*forms, node["max_map"]), node.inputs)
