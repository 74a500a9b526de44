"""ONNX's layers of neural networks."""

from typing import Any

from opsreg.core.dtypes import DType
from opsreg.core.errors import Mismatch
from opsreg.core.rules import differ, normal_axis, shapes_differ
from opsreg.onnx.converters import OnnxNode, Value, converts, dtype_of, maps

# Attention and RotaryEmbedding. FlexAttention holds subgraphs, so its function body runs.

SCORES = {0: "product", 1: "softcap", 2: "mask", 3: "softmax"}


def _window(node: OnnxNode, attribute: str) -> int | None:
    size: int = node.get(attribute, -1)
    return None if size == -1 else size


@converts("Attention")
def attention(node: OnnxNode) -> Any:
    """softmax_precision is not read: the softmax is in float32, or in float64 for such inputs."""
    mode = node["qk_matmul_output_mode"]
    if mode not in SCORES:
        raise Mismatch("qk_matmul_output_mode", "0 to 3", mode)
    return node.emit(
        "attention",
        *node.inputs,
        causal=node["is_causal"],
        scale=node["scale"],
        q_heads=node["q_num_heads"] or None,
        kv_heads=node["kv_num_heads"] or None,
        softcap=node["softcap"],
        left_window=_window(node, "left_window_size"),
        right_window=_window(node, "right_window_size"),
        pad_mask=node.opset >= 24,
        present=node.wants(1) or node.wants(2),
        scores=SCORES[mode] if node.wants(3) else None,
    )


@converts("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Any:
    return node.emit(
        "rotary_embedding",
        *node.inputs,
        heads=node["num_heads"] or None,
        rotated=node["rotary_embedding_dim"] or None,
        interleaved=node["interleaved"],
    )


@converts("Conv", "ConvTranspose")
def convolution(node: OnnxNode) -> Any:
    attributes = dict(node.attributes)
    x, weights, _ = node.inputs
    kernel_shape = attributes.pop("kernel_shape", None)
    if kernel_shape and shapes_differ(kernel_shape, weights.shape[2:]):
        raise Mismatch("kernel_shape", f"that of weights of shape {weights.shape}", kernel_shape)
    output_shape = node["output_shape"]
    if output_shape and len(output_shape) == x.rank:  # some exporters put batch and channels first
        attributes["output_shape"] = output_shape[2:]
    op = "conv" if node.op_type == "Conv" else "conv_transpose"
    return node.emit(op, *node.inputs, **attributes)


maps("Col2Im", "fold", strides="strides", dilations="dilations", pads="pads")


# ONNX's normalisations. The ops are as precise as any stash_type asks, so it only sets dtypes.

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


# ONNX's pooling. The ops have ONNX's attributes, which old opsets only lack.

_WINDOW: dict[str, Any] = {
    name: name for name in ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")
}

maps("AveragePool", "average_pool", count_include_pad="count_include_pad", **_WINDOW)
maps("LpPool", "lp_pool", p="p", **_WINDOW)
maps("GlobalAveragePool", "global_average_pool")
maps("GlobalMaxPool", "global_max_pool")
maps("GlobalLpPool", "global_lp_pool", p="p")
maps("MaxUnpool", "max_unpool", kernel_shape="kernel_shape", strides="strides", pads="pads")


@converts("MaxPool")
def max_pool(node: OnnxNode) -> list[Any]:
    window = {name: node[name] for name in _WINDOW}
    outputs = [node.emit("max_pool", *node.inputs, **window)]
    if node.wants(1):
        order = node["storage_order"]
        outputs.append(node.emit("max_pool_indices", *node.inputs, column_major=order, **window))
    return outputs


@converts("RNN", "GRU", "LSTM")
def recurrent_layer(node: OnnxNode) -> Any:
    recurrence = node.inputs[2]
    if recurrence.rank == 3 and differ(node["hidden_size"], recurrence.shape[2]):
        raise Mismatch("hidden_size", f"{recurrence.shape[2]}, as in R", node["hidden_size"])
    direction = node["direction"].replace("foward", "forward")  # the default of GRU's opset 1
    activations = [name.lower() for name in node.get("activations", ())]
    if node.op_type == "RNN" and direction != "bidirectional" and len(activations) == 2:
        del activations[1]  # its default names two, whatever the direction
    flags = node.attributes.keys() & {"linear_before_reset", "input_forget"}
    return node.emit(
        node.op_type.lower(),
        *node.inputs,
        direction=direction,
        batch_first=node["layout"],
        activations=activations or None,
        alphas=node["activation_alpha"],
        betas=node["activation_beta"],
        clip=node["clip"],
        **{flag: node[flag] for flag in flags},
    )


maps("Softmax", "softmax", since=13, axis="axis")
maps("LogSoftmax", "log_softmax", since=13, axis="axis")


@converts("Softmax", "LogSoftmax", until=12)
def over_trailing_axes(node: OnnxNode) -> Any:
    """Before opset 13, the axis and all those after it count as one."""
    (x,) = node.inputs
    op = "softmax" if node.op_type == "Softmax" else "log_softmax"
    axis = normal_axis(node["axis"], x.rank)
    if axis == x.rank - 1:
        return node.emit(op, x)
    rows = node.emit("flatten_2d", x, axis=axis)
    return node.emit("reshape", node.emit(op, rows), node.emit("shape_of", x))


# Whether each rule takes decay, and whether it takes beta.
UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@converts("TensorScatter")
def update_cache(node: OnnxNode) -> Any:
    mode = node["mode"]
    if mode not in ("linear", "circular"):
        raise Mismatch("mode", "'linear' or 'circular'", repr(mode))
    return node.emit("update_cache", *node.inputs, axis=node["axis"], circular=mode == "circular")


@converts("CausalConvWithState")
def causal_conv(node: OnnxNode) -> Any:
    activation = "silu" if node["activation"] == "swish" else node["activation"]
    return node.emit("causal_conv", *node.inputs, dilation=node["dilation"], activation=activation)


@converts("LinearAttention")
def linear_attention(node: OnnxNode) -> Any:
    gates = tuple(gate is not None for gate in node.inputs[4:])
    if UPDATE_RULES.get(node["update_rule"]) != gates:
        fitting = next(rule for rule, taken in UPDATE_RULES.items() if taken == gates)
        expected = f"{fitting!r}, for which of decay and beta are given"
        raise Mismatch("update_rule", expected, repr(node["update_rule"]))
    return node.emit(
        "linear_attention",
        *node.inputs,
        q_heads=node["q_num_heads"],
        k_heads=node["kv_num_heads"],
        v_heads=node["v_num_heads"] or None,
        scale=node["scale"] or None,
        trajectory=node.wants(2),
    )
