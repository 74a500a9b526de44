"""ONNX's gathers and scatters."""

from opsreg.onnx.converters import maps

maps("Gather", "gather", axis="axis")
maps("GatherElements", "gather_elements", axis="axis")
maps("GatherND", "gather_nd", batch_dims="batch_dims")
maps("Compress", "compress", axis="axis")
maps("NonZero", "nonzero")


maps("Scatter", "scatter_elements", axis="axis")
maps("ScatterElements", "scatter_elements", axis="axis", reduction="reduction")
maps("ScatterND", "scatter_nd_update", reduction="reduction")
