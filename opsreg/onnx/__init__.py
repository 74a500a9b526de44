"""ONNX files as graphs, and graphs as ONNX files."""

from opsreg.onnx import backend
from opsreg.onnx.loading import load

__all__ = ["backend", "load"]
