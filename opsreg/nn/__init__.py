"""Layers with `forward` and `backward`, in the manner of BigDL and DJL."""

from opsreg.nn.fixed import ELU, LeakyReLU
from opsreg.nn.layer import Layer
from opsreg.nn.loading import load
from opsreg.nn.prelu import PReLU
from opsreg.nn.sequential import Sequential

__all__ = ["ELU", "Layer", "LeakyReLU", "PReLU", "Sequential", "load"]
