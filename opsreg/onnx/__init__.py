"""ONNX files as graphs, and graphs as ONNX files."""

from opsreg.onnx import backend
from opsreg.onnx.exporting import export
from opsreg.onnx.loading import load
from opsreg.onnx.saving import save

__all__ = ["backend", "export", "load", "save"]
