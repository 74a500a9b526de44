import numpy as np
import onnxruntime

import opsreg
from opsreg.graph import Builder


def test_an_ignored_label_has_no_gradient_in_an_exported_graph(tmp_path):
    builder = Builder()
    x, labels = builder.input("x", (3, 3), "float32"), builder.input("labels", (3,), "int64")
    dx = builder.nll_loss_bp(x, labels, None, np.float32(1), ignore_index=1)
    opsreg.onnx.export(builder.build(dx=dx), tmp_path / "step.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    (got,) = session.run(None, {"x": np.ones((3, 3), "f4"), "labels": np.array([0, 1, 2])})
    np.testing.assert_array_equal(got, np.diag([-0.5, 0, -0.5]))
