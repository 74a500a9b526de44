"""ONNX's normalisations. The ops are as precise as any stash_type asks, so it only sets dtypes."""

from typing import Any

from opsreg.core.dtypes import DType
from opsreg.core.rules import normal_axis
from opsreg.onnx.converters import OnnxNode, Value, converts, dtype_of, maps

maps("InstanceNormalization", "instance_norm", epsilon="epsilon")
maps("GroupNormalization", "group_norm", groups="num_groups", epsilon="epsilon")
maps("LpNormalization", "lp_normalize", axis="axis", p="p")
maps("LRN", "local_response_norm", size="size", alpha="alpha", beta="beta", bias="bias")


def in_dtype(node: OnnxNode, x: Value, dtype: DType) -> Any:
    return x if x.dtype == dtype else node.emit("cast", x, dtype=dtype)


def _trailing_axes(node: OnnxNode) -> tuple[int, ...]:
    rank = node.inputs[0].rank
    return tuple(range(normal_axis(node["axis"], rank) - rank, 0))


@converts("LayerNormalization")
def layer_norm(node: OnnxNode) -> list[Any]:
    attributes = {"axes": _trailing_axes(node), "epsilon": node["epsilon"]}
    outputs = [node.emit("layer_norm", *node.inputs, **attributes)]
    if node.wants(1) or node.wants(2):
        statistics = node.emit("layer_norm_statistics", node.inputs[0], **attributes)
        outputs += [in_dtype(node, each, dtype_of(node["stash_type"])) for each in statistics]
    return outputs


@converts("RMSNormalization")
def rms_norm(node: OnnxNode) -> Any:
    x, gain = node.inputs
    y = node.emit("rms_norm", x, gain, axes=_trailing_axes(node), epsilon=node["epsilon"])
    return in_dtype(node, y, gain.dtype)


@converts("MeanVarianceNormalization")
def mean_variance_norm(node: OnnxNode) -> Any:
    (x,) = node.inputs
    axes = node["axes"] or tuple(range(x.rank))
    return node.emit("mean_variance_norm", x, axes=axes, epsilon=node["epsilon"])


@converts("BatchNormalization")
def batch_norm(node: OnnxNode) -> list[Any]:
    x, gain, bias, *running = node.inputs
    # Before opset 14, asking for the statistics is what turns training on.
    if not node.get("training_mode", any(node.wanted[1:])):
        y = node.emit("batch_norm", *node.inputs, epsilon=node["epsilon"])
        return [in_dtype(node, y, x.dtype)]
    y, *current = node.emit("batch_norm_training", x, gain, bias, epsilon=node["epsilon"])
    momentum = node["momentum"]
    updated = [
        in_dtype(node, old, new.dtype) * momentum + new * (1 - momentum)
        for old, new in zip(running, current, strict=True)
    ]
    statistics = [in_dtype(node, each, running[0].dtype) for each in (*updated, *current)]
    return [in_dtype(node, y, x.dtype), *statistics][: node.output_count]
