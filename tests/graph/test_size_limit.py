"""`max_tensor_bytes` where the declared shapes do not show how much a call will allocate."""

import numpy as np
import pytest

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


CASES = {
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
