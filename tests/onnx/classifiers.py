"""The image classifiers that come with onnx, with random weights put in."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
CLASSIFIERS = [
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
]


def classifier(name, random):
    """The files make each weight with ConstantOfShape, and equal weights would hide faults."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = numpy_helper.to_array(stored[node.input[0]])
        weights = random.random(shape, np.float32)
        if len(shape) > 1 and np.prod(shape[1:]) > 1:
            weights -= 0.5
            weights *= np.float32(np.sqrt(12 / np.prod(shape[1:])))
        else:
            weights += 0.5  # it may be a variance
        graph.initializer.append(numpy_helper.from_array(weights, node.output[0]))
        graph.node.remove(node)
    model.ir_version = 4
    if graph.node[-1].op_type == "Softmax":  # which may saturate, so the logits are compared too
        graph.output.add(name=graph.node[-1].input[0])
    return model
