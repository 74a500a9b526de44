"""Finds where two runs of an ONNX model, or two models, part ways."""
