"""DFT, STFT, the windows and MelWeightMatrix."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts, maps

maps("DFT", "dft", since=20, inverse="inverse", onesided="onesided")
maps("STFT", "stft", onesided="onesided")
maps("HannWindow", "hann_window", periodic="periodic", dtype="output_datatype")
maps("BlackmanWindow", "blackman_window", periodic="periodic", dtype="output_datatype")
maps("MelWeightMatrix", "mel_weight_matrix", dtype="output_datatype")


@converts("DFT", until=19)
def dft_with_axis_attribute(node: OnnxNode) -> Any:
    axis = node.constant(node["axis"])
    return node.emit("dft", *node.inputs, axis, inverse=node["inverse"], onesided=node["onesided"])


@converts("HammingWindow")
def hamming_window(node: OnnxNode) -> Any:
    return node.emit(
        "hamming_window",
        *node.inputs,
        periodic=node["periodic"],
        dtype=node["output_datatype"],
        # The coefficients were fixed before opset 29, and not at its defaults.
        alpha=node.get("alpha", 25 / 46),
        beta=node.get("beta", 21 / 46),
    )
