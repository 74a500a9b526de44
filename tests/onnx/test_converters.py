"""How an operator's converter is found, and what `maps` makes of old opsets' attributes."""

import pkgutil

import numpy as np
import pytest

from opsreg import OpError
from opsreg.core.attributes import Attribute
from opsreg.onnx import converters, load, operators
from tests.helpers import normal, run_python
from tests.onnx.support import assert_matches_onnxruntime, one_node

X = normal((2, 1, 3))


@pytest.mark.parametrize(
    ("op_type", "opset", "options"),
    [
        ("Squeeze", 11, {"axes": [1]}),
        ("Squeeze", 11, {}),
        ("Unsqueeze", 11, {"axes": [0, -1]}),
        ("Slice", 9, {"starts": [1], "ends": [3], "axes": [2]}),
        ("Pad", 10, {"pads": [0, 0, 1, 0, 0, 2], "value": 1.5}),
        ("Split", 11, {"split": [1, 2], "axis": 2, "outputs": 2}),
        ("TopK", 9, {"k": 2, "outputs": 2}),
        ("Hardmax", 11, {"axis": 0}),
        ("Hardmax", 11, {"axis": 2}),
    ],
)
def test_an_attribute_of_an_old_opset(op_type, opset, options):
    assert_matches_onnxruntime(op_type, X, opset=opset, **options)


def test_a_value_that_only_the_op_has_is_refused():
    with pytest.raises(OpError, match="approximate: expected one of 'none', 'tanh', got 'sigmoid'"):
        load(one_node("Gelu", X, approximate="sigmoid"))


def test_every_area_is_listed():
    areas = {each.name for each in pkgutil.iter_modules(operators.__path__)}
    assert areas == set(" ".join(converters._AREAS.values()).split())


def test_areas_are_imported_as_needed_and_again_after_ctrl_c(tmp_path):
    """Relu's pair is stated before its converter, and would refuse integers."""
    x = np.int32([-1, 2])
    (tmp_path / "relu.onnx").write_bytes(one_node("Relu", x).SerializeToString())
    run_python(f"""
    import sys, numpy as np, pytest, opsreg.onnx
    from opsreg.onnx import forms

    def interrupt(*ops, **options):
        raise KeyboardInterrupt

    path = {str(tmp_path / "relu.onnx")!r}
    forms.exports, exports = interrupt, forms.exports
    pytest.raises(KeyboardInterrupt, opsreg.onnx.load, path)
    forms.exports = exports
    (y,) = opsreg.onnx.InferenceSession(path).run(None, {{"x0": np.int32([-1, 2])}})
    assert y.tolist() == [0, 2]
    areas = [name for name in sys.modules if name.startswith("opsreg.onnx.operators.")]
    assert areas == ["opsreg.onnx.operators.elementwise"], areas
    """)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [("ints", 1, 2**64), ("ints", 1, True), ("floats", 0.5, np.nan), ("strs", "<", 1)],
)
def test_each_value_in_a_table_as_long_as_a_forest_is_checked(kind, good, bad):
    table = Attribute("table", kind)
    assert table.convert([good] * 1000) == (good,) * 1000
    with pytest.raises(OpError, match="table: expected a sequence"):
        table.convert([good] * 1000 + [bad])
