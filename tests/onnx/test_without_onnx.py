"""Loading reads messages, tensors and schemas by itself, and must agree with onnx on them."""

import attrs
import numpy as np
import onnx
import pytest
from onnx import defs, helper, numpy_helper

from opsreg import OpError
from opsreg.onnx import schemas
from opsreg.onnx.tensors import TensorReader
from tests.helpers import run_python

DTYPES = ["float32", "float64", "float16", "bool", "int8", "uint8", "int32", "int64", "int16"]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_is_read_from_bytes_or_from_a_list(dtype, raw):
    expected = np.array([[0, -3, 100], [1, -128, 127]]).astype(dtype)
    number = helper.np_dtype_to_tensor_dtype(expected.dtype)
    tensor = helper.make_tensor("t", number, (2, 3), expected.tobytes() if raw else expected, raw)
    np.testing.assert_array_equal(TensorReader().dense(tensor), expected, strict=True)
    tensor.dims[0] = 3
    with pytest.raises(OpError, match="tensor 't'"):
        TensorReader().dense(tensor)


def test_strings_stay_as_they_are():
    expected = np.array([["é", ""], ["a\0", "1"]], object)
    assert TensorReader().dense(numpy_helper.from_array(expected)).tolist() == expected.tolist()


def test_the_table_of_schemas_is_that_of_onnx():
    def fields(schema):
        values = attrs.astuple(schema, recurse=False)
        return [list(each) if isinstance(each, tuple) else each for each in values]

    for source in defs.get_all_schemas_with_history():
        if source.since_version <= schemas.REVIEWED_OPSETS.get(source.domain, 0):
            listed = schemas._listed(source.domain, source.name)
            assert fields(schemas.schema_of(source)) in map(fields, listed), source.name
            found = schemas.schema_for(source.domain, source.name, source.since_version)
            assert found.since_version == source.since_version


def test_a_model_runs_without_the_slow_imports_and_onnx_still_works_afterwards(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[N] x) => (float[N] y) <float[2] w = {2, -3}> { p = Mul(x, w) y = Clip(p) }""")
    onnx.save(model, tmp_path / "model.onnx")
    program = f"""
import pickle, sys, numpy as np, opsreg.onnx
from opsreg.onnx.loading import read_source

path = {str(tmp_path / "model.onnx")!r}
session = opsreg.onnx.InferenceSession(path)
assert session.run(None, {{"x": np.float32([1, 2])}})[0].tolist() == [2, -6]
assert session.get_inputs()[0].type == "tensor(float)"
model, _ = read_source(path)
slow = {{"onnx", "ml_dtypes", "scipy", "rich", "cupy"}}
assert not (loaded := [name for name in sys.modules if name.split(".")[0] in slow]), loaded

import onnx
assert type(model) is onnx.ModelProto and pickle.loads(pickle.dumps(model)) == model
onnx.checker.check_model(model)
opsreg.onnx.save(opsreg.onnx.load(onnx.load(path)), path)
"""
    run_python(program)
