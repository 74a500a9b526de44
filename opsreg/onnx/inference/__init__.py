"""onnxruntime's interface, so that a program written for it runs by changing its import."""
