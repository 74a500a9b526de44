"""`max_tensor_bytes` where the declared shapes do not show how much a call will allocate."""

import io

import numpy as np
import pytest
from PIL import Image

import opsreg
from opsreg import OpError, Session, TensorSpec, ops
from opsreg.graph import Builder
from tests.memory import with_peak

LIMIT = 2**16


def text(count, length):
    return np.array(["a " * length] + [""] * (count - 1), object)


def doubled(x):
    for _ in range(26):
        x = ops.string_concat(x, x)
    return x


def run(function, x, registry=None):
    g = Builder(registry=registry)
    graph = g.build(y=function(g.input("x", x.shape, x.dtype)))
    return Session(graph, max_tensor_bytes=LIMIT).run({"x": x})["y"]


def blank_png(side):
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return np.frombuffer(file.getvalue(), np.uint8)


def every_box_survives(scores):
    return ops.non_max_suppression(np.zeros((1, 100, 4), "f4"), scores, [100], None, None)


CASES = {
    "nonzero": (ops.nonzero, np.ones((4,) * 9, bool)),
    "compress": (lambda x: ops.compress(x, [True, True], axis=-2), np.ones((2, 2**20), "f4")),
    "unique_all": (lambda x: ops.unique_all(x)[0], np.ones(2**20, "i1")),
    "unique rows": (lambda x: ops.unique_all(x, axis=0)[0], np.eye(130, dtype="i4")),
    "non_max_suppression": (every_box_survives, np.ones((1, 1000, 100), "f4")),
    "decode_image": (ops.decode_image, blank_png(2000)),
    "string_split": (lambda x: ops.string_split(x)[0], text(2000, 2000)),
    "string_concat": (doubled, text(1, 1)),
    "folded": (lambda x: ops.string_concat(x, doubled(x.draft.constant(text(1, 1)))), text(1, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_before_it_is_allocated(name):
    def attempt():
        with pytest.raises(OpError, match="past the limit of 65,536") as caught:
            run(*CASES[name])
        return caught.value

    assert attempt().constraint == "max_tensor_bytes"
    assert with_peak(attempt)[1] < 2**21


FAR = {"pads": (1500,) * 4, "strides": (1500, 1500)}
PADDED = {
    "conv": lambda x: ops.conv(x, x, **FAR),
    "dilated conv": lambda x: ops.conv(x, x, pads=(1500,) * 4, dilations=(3000, 3000)),
    "conv_transpose": lambda x: ops.conv_transpose(x, x, pads=(1500,) * 4, strides=(3000, 3000)),
    "conv_integer": lambda x: ops.conv_integer(x.astype("int8"), x.astype("int8"), **FAR),
    "deform_conv": lambda x: ops.deform_conv(x, x, np.zeros((1, 8, 3, 3), x.dtype), **FAR),
    "max_pool": lambda x: ops.max_pool(x, kernel_shape=(1501, 1501), **FAR),
    "max_pool_indices": lambda x: ops.max_pool_indices(x, kernel_shape=(1501, 1501), **FAR),
    "average_pool": lambda x: ops.average_pool(x, kernel_shape=(1501, 1501), **FAR),
    "lp_pool": lambda x: ops.lp_pool(x, kernel_shape=(1501, 1501), **FAR),
    "pad and crop": lambda x: ops.pad(x, [0, 0, 3000, 3000, 0, 0, -3000, -3000]),
}


@pytest.mark.parametrize("name", PADDED)
def test_padding_is_never_allocated(name):
    """The sizes vary, so that a compiled kernel takes even this small a call."""
    g = Builder()
    graph = g.build(y=PADDED[name](g.input("x", ("N", 1, 2, 2))))
    feeds = {"x": np.ones((1, 1, 2, 2), "f4")}
    Session(graph).run(feeds)  # imports and compiles
    assert with_peak(lambda: Session(graph, max_tensor_bytes=LIMIT).run(feeds))[1] < 2**21


def test_a_kernel_that_does_not_ask_is_still_caught(registry):
    repeat = opsreg.declare(
        "repeat",
        inputs=["x"],
        infer=lambda x: TensorSpec((None,), x.dtype),
        kernel=lambda x: x.repeat(int(x[0])),
        registry=registry,
    )
    assert len(run(repeat, np.float32([LIMIT / 4]), registry)) == LIMIT / 4
    with pytest.raises(OpError, match="max_tensor_bytes"):
        run(repeat, np.float32([LIMIT / 4 + 1]), registry)


def test_the_steps_of_a_definition_obey_it_and_later_calls_do_not(registry):
    @opsreg.define(registry=registry, gradient=False)
    def gram_corner(x):
        return (x[:, None] @ x[None, :])[0, 0]

    x = np.full(200, 3, "f4")
    with pytest.raises(OpError, match="max_tensor_bytes"):
        run(gram_corner, x, registry)
    assert gram_corner(x) == 9
    assert ops.string_split(text(200, 200))[0].shape == (200, 200)
