"""Files whose weights are read past the parser."""

import tracemalloc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import opsreg

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "small": np.float32([1, 2]),
    "matrix": RANDOM.standard_normal((600, 500), np.float32),
    "halves": RANDOM.standard_normal(50_001).astype("float16"),
    "listed": RANDOM.standard_normal(30_000, np.float32),
    "nibbles": RANDOM.integers(-8, 8, 200_001).astype(
        helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
    ),
    "last": np.int64([3]),
}


def model_bytes(change=lambda tensors: None):
    tensors = {name: numpy_helper.from_array(x, name) for name, x in ARRAYS.items()}
    tensors["listed"] = helper.make_tensor("listed", TensorProto.FLOAT, [30_000], ARRAYS["listed"])
    tensors["matrix"].doc_string = "A field that follows the data."
    change(tensors)
    outputs = [helper.make_tensor_value_info(n, t.data_type, t.dims) for n, t in tensors.items()]
    graph = helper.make_graph([], "weights", [], outputs, list(tensors.values()))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def test_every_weight_is_read_and_outlives_the_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_bytes())
    (link := tmp_path / "link").symlink_to(path)
    tracemalloc.start()
    graph = opsreg.onnx.load(link)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - held < ARRAYS["matrix"].nbytes
    path.write_bytes(b"")
    for name, expected in ARRAYS.items():
        assert_array_equal(graph.constants[name], expected, strict=True)


@pytest.mark.parametrize("kept", [1_100_000, -1, -40])
def test_a_truncated_file_is_refused(tmp_path, kept):
    (path := tmp_path / "model.onnx").write_bytes(model_bytes()[:kept])
    with pytest.raises(opsreg.OpError, match="truncated"):
        opsreg.onnx.load(path)


def test_data_of_the_wrong_length_is_refused(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_bytes(lambda t: t["matrix"].dims.append(2)))
    with pytest.raises(opsreg.OpError, match=r"'matrix'.*2400000 bytes"):
        opsreg.onnx.load(path)


def test_a_large_text_file_still_loads(tmp_path):
    onnx.save(onnx.load_from_string(model_bytes()), path := tmp_path / "model.json")
    assert_array_equal(opsreg.onnx.load(path).constants["matrix"], ARRAYS["matrix"])
