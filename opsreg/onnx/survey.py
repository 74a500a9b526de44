"""Looks over a whole model before any of it is imported, to name all that is unsupported."""

import graphlib
from collections.abc import Iterable, Mapping

from opsreg.core.errors import OpError
from opsreg.core.registry import Registry
from opsreg.onnx.converters import converter_for
from opsreg.onnx.custom import DEFERRED_DOMAIN, DOMAIN, VERSION, custom_op, unwrapped
from opsreg.onnx.importer import FunctionKey, function_key
from opsreg.onnx.package import onnx
from opsreg.onnx.schemas import (
    REVIEWED_OPSETS,
    domain_of,
    has_schemas,
    newest_opset,
    opsets_of,
    schema_for,
)
from opsreg.onnx.structure import all_nodes, label

MAX_CALL_DEPTH = 50
MAX_INLINED_NODES = 1_000_000


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(domain_of(each.domain), each.name, each.overload): each for each in model.functions}


def is_supported(domain: str, op_type: str, opset: int, registry: Registry | None = None) -> bool:
    schema = schema_for(domain, op_type, opset)
    has_converter = converter_for(domain, op_type, opset) is not None
    if schema is not None:
        return schema.is_reviewed and (has_converter or schema.has_body)
    is_a_vendors = not has_schemas(domain) or op_type == "SimplifiedLayerNormalization"
    return (is_a_vendors and has_converter) or custom_op(domain, op_type, opset, registry)


def require_supported(
    model: onnx.ModelProto, opsets: Mapping[str, int], registry: Registry | None
) -> None:
    functions = local_functions(model)
    bodies: list[tuple[Iterable[onnx.NodeProto], Mapping[str, int]]] = [(model.graph.node, opsets)]
    for key in _called_functions(model, functions):
        bodies.append((functions[key].node, {**opsets, **opsets_of(functions[key].opset_import)}))
    first_use: dict[tuple[str, str, int], onnx.NodeProto] = {}
    for nodes, imported in bodies:
        for each in all_nodes(nodes):
            if function_key(each) not in functions:
                node, versions = unwrapped(each, imported)
                domain = str(domain_of(node.domain))  # a name that is not UTF-8 comes as bytes
                first_use.setdefault((domain, str(node.op_type), versions.get(domain, 0)), node)
    unsupported = [
        f"{op_type} ({domain or 'ai.onnx'} {f'opset {opset}' if opset else 'is not imported'}, "
        f"node {label(node)!r}{_unreviewed(domain, op_type, opset)})"
        for (domain, op_type, opset), node in first_use.items()
        if not is_supported(domain, op_type, opset, registry)
    ]
    if unsupported:
        advice = "".join(dict.fromkeys(_too_new(domain, opset) for domain, _, opset in first_use))
        message = f"unsupported operators: {'; '.join(unsupported)}{advice}"
        raise OpError(message, constraint="operator")


def _unreviewed(domain: str, op_type: str, opset: int) -> str:
    schema = schema_for(domain, op_type, opset)
    if schema is None or schema.is_reviewed:
        return ""
    return f": its version {schema.since_version} is newer than opsreg knows, so upgrade opsreg"


def _too_new(domain: str, opset: int) -> str:
    if domain in (DOMAIN, DEFERRED_DOMAIN) and opset > VERSION:
        return ". The file comes from a later opsreg: upgrade opsreg"
    newest = newest_opset(domain)
    if newest is None or opset <= newest:
        return ""
    packages = "onnx" if opset <= REVIEWED_OPSETS.get(domain, 0) else "onnx and opsreg"
    return (
        f". onnx {onnx.__version__} knows {domain or 'ai.onnx'} up to opset {newest}: "
        f"upgrade {packages}, or export the model in an older opset"
    )


def _called_functions(
    model: onnx.ModelProto, functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> set[FunctionKey]:
    """The local functions in use, once it is seen that inlining them will end, and soon."""
    if not functions:
        return set()
    main = ("", "", "")
    bodies = {main: model.graph.node, **{key: each.node for key, each in functions.items()}}
    keys = {caller: list(map(function_key, all_nodes(body))) for caller, body in bodies.items()}
    calls = {caller: [key for key in used if key in functions] for caller, used in keys.items()}
    try:
        order = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        raise OpError(f"the function {error.args[1][0][1]!r} calls itself") from None
    depth: dict[FunctionKey, int] = {}
    size: dict[FunctionKey, int] = {}
    for key in order:
        depth[key] = 1 + max((depth[callee] for callee in calls[key]), default=0)
        size[key] = len(keys[key]) + sum(size[callee] for callee in calls[key])
    if depth[main] - 1 > MAX_CALL_DEPTH or size[main] - len(keys[main]) > MAX_INLINED_NODES:
        limits = f"{MAX_CALL_DEPTH} levels or {MAX_INLINED_NODES:,} nodes"
        raise OpError(f"the model's functions expand to more than {limits}")
    called = {main}
    for key in reversed(order):
        called.update(calls[key] if key in called else ())
    return called - {main}
