"""A `registry=` of the wrong type is named, wherever one is taken."""

import numpy as np
import pytest

import opsreg
from opsreg.graph import Builder
from tests.helpers import refused
from tests.onnx.support import parse

X = np.ones(2, "f4")
MODEL = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")

ENTRIES = {
    "execute": lambda **given: opsreg.execute("relu", X, **given),
    "ops": lambda **given: opsreg.ops.relu(X, **given),
    "infer": lambda **given: opsreg.infer("relu", X, **given),
    "get_op": lambda **given: opsreg.get_op("relu", **given),
    "list_ops": opsreg.list_ops,
    "register_kernel": lambda **given: opsreg.register_kernel("relu", abs, name="mine", **given),
    "declare": lambda **given: opsreg.declare("mine", inputs=["x"], **given),
    "elementwise": lambda **given: opsreg.elementwise(lambda x: x, name="mine", **given),
    "define": lambda **given: opsreg.define(lambda x: x, name="mine", **given),
    "Registry": lambda registry: opsreg.Registry(registry),
    "Builder": Builder,
    "load": lambda **given: opsreg.onnx.load(MODEL, **given),
    "check": lambda **given: opsreg.conformance.check("relu", **given),
    "diff": lambda **given: opsreg.conformance.diff(MODEL, "unoptimized", **given),
}


@pytest.mark.parametrize("wrong", ["mine", opsreg.Registry], ids=["a name", "the class"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_it_is_refused(entry, wrong):
    with refused("expected an opsreg.Registry"):
        ENTRIES[entry](registry=wrong)
