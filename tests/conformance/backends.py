"""A runtime with onnx's Backend interface, and one fault of each kind."""

import os
import time

import numpy as np


class Faulty:
    def __init__(self, model):
        self._operator = model.graph.node[0].op_type

    @classmethod
    def prepare(cls, model, device):
        return cls(model)

    def run(self, inputs):
        print("a runtime may write to its standard output")
        (x,) = inputs
        if x.dtype != np.float32:
            raise NotImplementedError
        if self._operator == "Abs" and x.size == 0:
            os._exit(3)
        if self._operator == "Neg" and x.size == 0:
            time.sleep(60)
        return [
            {"Abs": np.abs, "Neg": np.negative, "Tanh": np.tanh, "Exp": np.exp2}[self._operator](x)
        ]
