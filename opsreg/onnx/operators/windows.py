"""ONNX's convolutions and pools. The ops have ONNX's attributes, which old opsets only lack."""

import contextlib
import operator
from typing import Any

from opsreg.catalogue.nn.window_steps import ANY_SIZE, pads_of
from opsreg.catalogue.nn.windows import Sliding, Windows
from opsreg.core.errors import Mismatch, Undecided
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import Shape
from opsreg.onnx.converters import OnnxNode, converts, maps
from opsreg.onnx.forms import OpNode, exports, require

maps("Conv", "conv")
maps("ConvTranspose", "conv_transpose")
maps("ConvInteger", "conv_integer")
maps("QLinearConv", "quantized_conv")
maps("DeformConv", "deform_conv", groups="group", offset_groups="offset_group")
maps("Col2Im", "fold")
maps("AveragePool", "average_pool")
maps("LpPool", "lp_pool")
maps("MaxPool", "max_pool")
maps("MaxUnpool", "max_unpool")
maps("GlobalAveragePool", "global_average_pool")
maps("GlobalLpPool", "global_lp_pool")
maps("GlobalMaxPool", "global_max_pool")


@converts("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv")
def convolution(node: OnnxNode) -> Any:
    x, weights = node.inputs[0], node.inputs[3 if node.op_type == "QLinearConv" else 1]
    kernel_shape, output_shape = node["kernel_shape"], node["output_shape"]
    if kernel_shape and shapes_differ(kernel_shape, weights.shape[2:]):
        raise Mismatch("kernel_shape", f"that of weights of shape {weights.shape}", kernel_shape)
    if output_shape and len(output_shape) == x.rank:  # some exporters put batch and channels first
        output_shape = output_shape[2:]
    return node.mapped(output_shape=output_shape)


@converts("MaxPool")
def max_pool(node: OnnxNode) -> list[Any]:
    outputs, window = [node.mapped()], dict(node.attributes)
    if node.wants(1):
        order = window.pop("storage_order", None)
        outputs.append(node.emit("max_pool_indices", *node.inputs, column_major=order, **window))
    return outputs


@exports("conv", "average_pool", "lp_pool", "max_pool")
def export_windows(node: OpNode) -> Any:
    return node.mapped(**_placing(node))


@exports("max_pool_indices", operator="MaxPool")
def export_max_pool_indices(node: OpNode) -> Any:
    order = {"column_major": None, "storage_order": node["column_major"]}
    return node.mapped(outputs=2, **order, **_placing(node))[1]


@exports("global_average_pool", "global_lp_pool", "global_max_pool")
def export_global_pool(node: OpNode) -> Any:
    require(getattr(node.inputs[0].spec, "rank", 3) > 2, "a global pool needs a spatial axis")
    return node.mapped()


@exports("conv_transpose")
def export_conv_transpose(node: OpNode) -> Any:
    """Runtimes differ on output_shape, SAME and a large output_padding, so those are spelt out."""
    x, weights, bias = node.inputs
    strides = node["strides"] or (1,) * len(node["output_padding"])
    overhangs = any(map(operator.ge, node["output_padding"], strides))
    is_plain = node["auto_pad"] in ("NOTSET", "VALID") and not (node["output_shape"] or overhangs)
    known = all(getattr(each.spec, "shape", None) for each in (x, weights))
    if is_plain or not known or not all(isinstance(dim, int) for dim in x.shape[2:]):
        return node.mapped(pads=node["pads"] if any(node["pads"]) else None)
    # The whole reach of the windows is computed, and then padded and cropped.
    y = node.mapped(x, weights, auto_pad=None, pads=None, output_padding=None, output_shape=None)
    windows = Sliding.of(node.attributes).onto(x.shape[2:], _kernel(node))
    after = [max(0, w.before + w.size - w.reach) for w in windows]
    if any(after):
        y = node.onnx("Pad", y, [0] * (len(windows) + 4) + after)
    starts, ends = [w.before for w in windows], [w.before + w.size for w in windows]
    y = node.onnx("Slice", y, starts, ends, list(range(2, x.rank)))
    return y if bias is None else y + node.reshape(bias, [-1] + [1] * (x.rank - 2))


def _kernel(node: OpNode) -> tuple[int, ...]:
    if "kernel_shape" in node.attributes:
        return tuple(node["kernel_shape"])
    return tuple(map(node.inputs[1].size, range(2, node.inputs[1].rank)))


def _windows(node: OpNode, image: Shape) -> Windows:
    """Their sizes and counts hold only where the image's sizes are known."""
    sizes = [dim if isinstance(dim, int) else ANY_SIZE for dim in image]
    return Sliding.of(node.attributes).over(sizes, _kernel(node))


def _placing(node: OpNode) -> dict[str, Any]:
    """Padding is explicit where it can be, since runtimes get SAME wrong with dilations."""
    changes: dict[str, Any] = {"auto_pad": None, "pads": None, "ceil_mode": None}
    if all(each == 1 for each in node["dilations"]):
        changes["dilations"] = None
    if node["auto_pad"] == "NOTSET":
        rounds_up = node.attributes.get("ceil_mode") or None
        if rounds_up and node.opset < 22:
            require(not _may_drop_a_window(node), "ceil_mode has another rule before opset 22")
        return changes | {"pads": node["pads"], "ceil_mode": rounds_up}
    if node["auto_pad"] == "VALID":
        return changes
    with contextlib.suppress(Undecided):
        windows = _windows(node, node.inputs[0].shape[2:])
        if all(w.stride == 1 or w.size != ANY_SIZE for w in windows):
            return changes | {"pads": pads_of(windows)}
    return changes | {"auto_pad": node["auto_pad"]}


def _may_drop_a_window(node: OpNode) -> bool:
    """Whether rounding up can give a window that starts in the padding."""
    count = len(node["kernel_shape"])
    for w in _windows(node, getattr(node.inputs[0].spec, "shape", (None,) * count)[-count:]):
        span = (w.kernel - 1) * w.dilation + 1
        is_short = w.size == ANY_SIZE or w.reach < w.before + w.size + w.after
        if is_short and w.after + w.stride > span:
            return True
    return False
