"""The converters, one file an area. `opsreg.onnx.converters` says how to write one."""
