"""DepthToSpace, SpaceToDepth, ReverseSequence and Trilu."""

from opsreg.onnx.converters import maps

maps("DepthToSpace", "depth_to_space", block_size="blocksize", mode="mode")
maps("SpaceToDepth", "space_to_depth", block_size="blocksize", mode="mode")
maps("ReverseSequence", "reverse_sequence", time_axis="time_axis", batch_axis="batch_axis")
maps("Trilu", "trilu", upper="upper")
