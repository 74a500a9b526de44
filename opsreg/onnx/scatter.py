"""Scatter, ScatterElements and ScatterND."""

from opsreg.onnx.converters import maps

maps("Scatter", "scatter_elements", axis="axis")
maps("ScatterElements", "scatter_elements", axis="axis", reduction="reduction")
maps("ScatterND", "scatter_nd_update", reduction="reduction")
