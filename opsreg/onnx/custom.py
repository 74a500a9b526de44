"""Registry ops as ONNX nodes, in the domain `opsreg`."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from opsreg.core.draws import KEY, PLACE, keyed
from opsreg.core.errors import OpError
from opsreg.core.registry import BUILTINS, GLOBAL, Registry, lookup
from opsreg.graph.ir import Key
from opsreg.onnx.converters import OnnxNode
from opsreg.onnx.package import onnx
from opsreg.onnx.schemas import has_schemas
from opsreg.onnx.structure import copy_of

DOMAIN = "opsreg"
VERSION = 1
"""Of the way that nodes in our domains are written."""
DEFERRED_DOMAIN = "opsreg.deferred"
"""Holds ONNX operators that were not yet converted. Each node names its own domain and opset."""
DOMAIN_ATTRIBUTE, OPSET_ATTRIBUTE = "opsreg_domain", "opsreg_opset"
PINNED_KEY = "opsreg.pinned"
"""In a model's metadata: `Graph.pinned`, as a JSON list."""
UNRANKED_KEY, UNTYPED_KEY = "opsreg.unranked", "opsreg.untyped"
"""Likewise the inputs and outputs whose shapes, or whole types, are there only for onnx.checker."""


def custom_op(domain: str, op_type: str, opset: int, registry: Registry | None) -> bool:
    """Whether a node calls a registry op: any op in our domain, and a user's in one of theirs."""
    registry = registry or GLOBAL
    if domain == DOMAIN:
        return 0 < opset <= VERSION and (op_type == KEY.name or op_type in registry)
    if has_schemas(domain) or op_type not in registry:
        return False
    return op_type not in BUILTINS or lookup(BUILTINS, op_type) is not lookup(registry, op_type)


def convert_custom(node: OnnxNode) -> Any:
    """A float that float32 cannot hold comes as a tensor."""
    attributes = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in node.attributes.items()
    }
    if node.op_type in ("cholesky", "cholesky_bp"):
        attributes.pop("precise", None)  # which the first release wrote in its files
    if node.op_type == KEY.name:
        return node.draft.construct(Key(node["stream"]), [])
    op = lookup(node.draft.registry or GLOBAL, node.op_type)
    return node.emit(keyed(op) if PLACE.name in attributes else op, *node.inputs, **attributes)


def unwrapped(
    node: onnx.NodeProto, opsets: Mapping[str, int]
) -> tuple[onnx.NodeProto, Mapping[str, int]]:
    """The ONNX node that a saved deferred node stands for, with its opset. Any other as it is."""
    if node.domain != DEFERRED_DOMAIN or opsets.get(DEFERRED_DOMAIN) != VERSION:
        return node, opsets
    inner = copy_of(node)
    opset = 0
    for attribute in list(inner.attribute):
        if attribute.name == DOMAIN_ATTRIBUTE:
            inner.domain = attribute.s.decode(errors="replace")
        elif attribute.name == OPSET_ATTRIBUTE:
            opset = attribute.i
        else:
            continue
        inner.attribute.remove(attribute)
    return inner, {**opsets, inner.domain: opset}


def listed_names(model: onnx.ModelProto, key: str) -> set[str]:
    text = next((each.value for each in model.metadata_props if each.key == key), "[]")
    try:
        return set(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise OpError(f"the metadata {key!r} is not a list of names") from None
