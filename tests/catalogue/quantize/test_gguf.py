import struct

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from opsreg import execute
from opsreg.catalogue.quantize.gguf import BLOCKS
from tests.onnx.support import one_node, run
from tests.sample_data import assert_identical


@pytest.mark.parametrize("name", BLOCKS)
def test_random_blocks_decode_as_in_the_reference(name):
    (length, size), count = BLOCKS[name], 400
    x = np.random.default_rng(0).integers(0, 256, count * size, "u1")
    model = one_node("DequantizePacked", x, opset=29, format=name, shape=[count // 2, 2 * length])
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, {"x0": x})
    assert_identical(run(model, x)[0], expected)


def test_many_blocks_keep_their_order():
    scales = np.arange(5000) % 2000
    x = np.frombuffer(b"".join(struct.pack("<e32b", d, *range(-16, 16)) for d in scales), "u1")
    y = execute("dequantize_packed", x, format="gguf:q8_0", shape=(5000, 32), dtype="float64")
    np.testing.assert_array_equal(y, np.outer(scales, range(-16, 16)))
