"""ONNX's attention, normalisations, recurrent layers and softmax."""

from typing import Any

from opsreg.catalogue.composing import as_dtype_of
from opsreg.catalogue.nn.recurrent_steps import ACTIVATIONS
from opsreg.core.dtypes import BOOL, FLOAT64
from opsreg.core.errors import Mismatch
from opsreg.core.rules import differ, normal_axis, shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, Spelt, Value, converts, dtype_of, maps, unset
from opsreg.onnx.forms import OpNode, exports, known_dtype, require

_SCORES = {0: "product", 1: "softcap", 2: "mask", 3: "softmax"}

# FlexAttention holds subgraphs, so its function body runs.
maps(
    "Attention",
    "attention",
    causal="is_causal",
    q_heads=unset("q_num_heads"),
    kv_heads=unset("kv_num_heads"),
    left_window=unset("left_window_size", -1),
    right_window=unset("right_window_size", -1),
    scores=Spelt("qk_matmul_output_mode", _SCORES, only=True),
)
maps(
    "LinearAttention",
    "linear_attention",
    q_heads="q_num_heads",
    k_heads="kv_num_heads",
    v_heads=unset("v_num_heads"),
    scale=unset("scale"),
)
maps(
    "RotaryEmbedding",
    "rotary_embedding",
    heads=unset("num_heads"),
    rotated=unset("rotary_embedding_dim"),
)
maps(
    "TensorScatter",
    "update_cache",
    circular=Spelt("mode", {"linear": False, "circular": True}, only=True),
)
maps(
    "CausalConvWithState",
    "causal_conv",
    activation=Spelt("activation", {"swish": "silu", "silu": "silu"}),
)


@converts("Attention")
def attention(node: OnnxNode) -> Any:
    """softmax_precision is not read: the softmax is in float32, or in float64 for such inputs."""
    unwanted = {} if node.wants(3) else {"scores": None}
    return node.mapped(pad_mask=node.opset >= 24, present=any(node.wanted[1:3]), **unwanted)


@exports("attention")
def export_attention(node: OpNode) -> Any:
    q, k, v, mask, *rest = node.inputs
    # Opset 23 does not pad a short mask, and nor does ONNX Runtime in any opset.
    is_padded = mask is not None and node["pad_mask"]
    require(not is_padded or (node.opset >= 24 and q.spec is None), "its mask may be short")
    if mask is not None and isinstance(mask.spec, TensorSpec) and isinstance(k.spec, TensorSpec):
        mask = _full_mask(node, mask)
    heads = {} if getattr(q.spec, "rank", 3) == 3 else {"q_heads": None, "kv_heads": None}
    return node.mapped(q, k, v, mask, *rest, pad_mask=None, present=None, **heads)


def _full_mask(node: OpNode, mask: Value) -> Any:
    """Runtimes want a row for each query, and would pad a single column rather than repeat it."""
    q, k, _, _, past, *_ = node.inputs
    keys = node.shape(k, -2, -1) if past is None else node.shape(k, -2, -1) + node.shape(past, 2, 3)
    if mask.dtype != BOOL:
        mask = node.cast(mask, q.dtype)
    least = node.joined(node.shape(q, -2, -1), [1] if node["pad_mask"] else keys)
    return node.onnx("Expand", mask, least)


_UPDATE_RULES = {
    # By whether there is a decay, and whether there is a beta.
    (False, False): "linear",
    (True, False): "gated",
    (False, True): "delta",
    (True, True): "gated_delta",
}


def _update_rule(node: OnnxNode | OpNode) -> str:
    return _UPDATE_RULES[node.inputs[4] is not None, node.inputs[5] is not None]


@converts("LinearAttention")
def linear_attention(node: OnnxNode) -> Any:
    if node["update_rule"] != _update_rule(node):
        expected = f"{_update_rule(node)!r}, for which of decay and beta are given"
        raise Mismatch("update_rule", expected, repr(node["update_rule"]))
    return node.mapped(trajectory=node.wants(2))


@exports("linear_attention")
def export_linear_attention(node: OpNode) -> Any:
    require(node.opset >= 29 or not node["trajectory"], "LinearAttention gives only the last state")
    v_heads = None if node["v_heads"] == node["k_heads"] else node["v_heads"]
    return node.mapped(update_rule=_update_rule(node), v_heads=v_heads, trajectory=None)


# ONNX's normalisations. The ops are as precise as any stash_type asks, so it only sets dtypes.

maps("BatchNormalization", "batch_norm")
maps("GroupNormalization", "group_norm", groups="num_groups")
maps("InstanceNormalization", "instance_norm")
maps("LayerNormalization", "layer_norm")
maps("LpNormalization", "lp_normalize")
maps("LRN", "local_response_norm")
maps("RMSNormalization", "rms_norm")


def trailing_axes(node: OnnxNode) -> tuple[int, ...]:
    rank = node.inputs[0].rank
    return tuple(range(normal_axis(node["axis"], rank) - rank, 0))


@converts("LayerNormalization")
def layer_norm(node: OnnxNode) -> list[Any]:
    attributes = {"axes": trailing_axes(node), "epsilon": node["epsilon"]}
    outputs = [node.emit("layer_norm", *node.inputs, **attributes)]
    if node.wants(1) or node.wants(2):
        statistics = node.emit("layer_norm_statistics", node.inputs[0], **attributes)
        outputs += [as_dtype_of(each, dtype_of(node["stash_type"])) for each in statistics]
    return outputs


@exports("layer_norm", "rms_norm")
def export_trailing_norm(node: OpNode) -> Any:
    """The normalised axes must be the last ones, and the parameters must lie along them alone."""
    x, *parameters = node.inputs
    require(known_dtype(x) != FLOAT64, "ONNX would work in float32")
    _require_one_dtype(node)
    axes = sorted(axis if axis < 0 else axis - x.rank for axis in node["axes"])
    require(axes == list(range(-len(axes), 0)), "ONNX normalises only the last axes")
    for each in parameters:
        if each is not None and all(isinstance(v.spec, TensorSpec) for v in (x, each)):
            require(not shapes_differ(each.shape, x.shape[-len(axes) :]), "gain is broadcast")
    return node.mapped(axes=None, axis=-len(axes))


def _require_one_dtype(node: OpNode) -> None:
    require(len(set(map(known_dtype, node.inputs)) - {None}) <= 1, "runtimes take one dtype")


@exports("group_norm")
def export_group_norm(node: OpNode) -> Any:
    x, gain, bias = node.inputs
    require(node.opset >= 21, "GroupNormalization has a gain for each group before opset 21")
    require(gain.sizes == bias.sizes == (x.size(1),) and x.rank > 2, "gain is not by channel")
    require(x.dtype != FLOAT64, "GroupNormalization would work in float32")
    return node.mapped()


@exports("batch_norm")
def export_batch_norm(node: OpNode) -> Any:
    x, gain, *_ = node.inputs
    require(getattr(x.spec, "rank", 2) > 1 and getattr(gain.spec, "rank", 1) == 1, "not by channel")
    _require_one_dtype(node)
    return node.mapped()


@exports("lp_normalize")
def export_lp_normalize(node: OpNode) -> Any:
    require(node["p"] in (1, 2), "LpNormalization has only the orders 1 and 2")
    return node.mapped()


@converts("RMSNormalization")
def rms_norm(node: OnnxNode) -> Any:
    return as_dtype_of(node.mapped(axes=trailing_axes(node)), node.inputs[1].dtype)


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
        return [as_dtype_of(node.mapped(), x.dtype)]
    y, *current = node.emit("batch_norm_training", x, gain, bias, epsilon=node["epsilon"])
    momentum = node["momentum"]
    updated = [
        as_dtype_of(old, new.dtype) * momentum + new * (1 - momentum)
        for old, new in zip(running, current, strict=True)
    ]
    statistics = [as_dtype_of(each, running[0].dtype) for each in (*updated, *current)]
    return [as_dtype_of(y, x.dtype), *statistics][: node.output_count]


_RECURRENT: dict[str, Any] = {
    "batch_first": "layout",
    "alphas": "activation_alpha",
    "betas": "activation_beta",
    "direction": Spelt("direction", {"foward": "forward", "forward": "forward"}),  # GRU's opset 1
}
maps("RNN", "rnn", **_RECURRENT)
maps("GRU", "gru", **_RECURRENT)
maps("LSTM", "lstm", **_RECURRENT)


@converts("RNN", "GRU", "LSTM")
def recurrent_layer(node: OnnxNode) -> Any:
    recurrence = node.inputs[2]
    if recurrence.rank == 3 and differ(node["hidden_size"], recurrence.shape[2]):
        raise Mismatch("hidden_size", f"{recurrence.shape[2]}, as in R", node["hidden_size"])
    activations = [name.lower() for name in node.get("activations", ())]
    if node.op_type == "RNN" and node["direction"] != "bidirectional" and len(activations) == 2:
        del activations[1]  # its default names two, whatever the direction
    return node.mapped(activations=activations or None)


_SPELLINGS = ("LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid")
_ACTIVATIONS = {name: name.title() for name in ACTIVATIONS} | {s.lower(): s for s in _SPELLINGS}


@exports("rnn", "gru", "lstm")
def export_recurrent_layer(node: OpNode) -> Any:
    """Steps come first, since ONNX Runtime has no other layout."""
    inputs, activations = list(node.inputs), node["activations"]
    if node["batch_first"]:
        for position in (0, 5, 6):
            if position < len(inputs) and inputs[position] is not None:
                inputs[position] = node.onnx("Transpose", inputs[position], perm=(1, 0, 2))
    each = {"rnn": 1, "gru": 2, "lstm": 3}[node.op.name]
    repeats = 2 if node["direction"] == "bidirectional" and len(activations) == each else 1
    y, *states = node.mapped(
        *inputs,
        batch_first=None,
        hidden_size=inputs[2].size(2),
        activations=[_ACTIVATIONS[name] for name in activations] * repeats,
        alphas=node["alphas"] * repeats,
        betas=node["betas"] * repeats,
    )
    if not node["batch_first"]:
        return y, *states
    states = [node.onnx("Transpose", state, perm=(1, 0, 2)) for state in states]
    return node.onnx("Transpose", y, perm=(2, 0, 1, 3)), *states


maps("Softmax", "softmax")
maps("LogSoftmax", "log_softmax")
maps("Hardmax", "hardmax")


@converts("Softmax", "LogSoftmax", "Hardmax", until=12)
def over_trailing_axes(node: OnnxNode) -> Any:
    """Before opset 13, the axis and all those after it count as one."""
    (x,) = node.inputs
    axis = normal_axis(node["axis"], x.rank)
    if axis == x.rank - 1:
        return node.mapped(axis=-1)
    rows = node.emit("flatten_2d", x, axis=axis)
    return node.emit("reshape", node.mapped(rows, axis=-1), node.emit("shape_of", x))
