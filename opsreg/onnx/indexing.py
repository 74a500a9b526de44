"""The gathers, Compress and NonZero."""

from opsreg.onnx.converters import maps

maps("Gather", "gather", axis="axis")
maps("GatherElements", "gather_elements", axis="axis")
maps("GatherND", "gather_nd", batch_dims="batch_dims")
maps("Compress", "compress", axis="axis")
maps("NonZero", "nonzero")
