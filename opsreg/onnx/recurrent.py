"""RNN, GRU and LSTM."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.core.rules import differ
from opsreg.onnx.converters import OnnxNode, converts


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
