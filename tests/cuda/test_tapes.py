"""A recurrent layer's tape on the GPU."""

import numpy as np
import pytest

from opsreg import execute
from tests.catalogue.nn.test_recurrent_gradients import random_call
from tests.draws import Draw

from .support import upload

pytestmark = pytest.mark.usefixtures("many_kernels")


@pytest.mark.parametrize(("op", "options"), [("lstm", {}), ("gru", {"linear_before_reset": True})])
def test_going_back_from_a_tape_gives_the_gradients(op, options):
    draw = Draw(0)
    inputs, drawn = random_call(draw, op, 3, 2, 4, 3)
    inputs, options = (
        [draw.normal(*x) if isinstance(x, tuple) else x for x in inputs],
        drawn | options,
    )
    expected = execute(f"{op}_bp", *inputs, *execute(op, *inputs, **options), **options)
    inputs = [x if x is None else upload(x) for x in inputs]
    *outputs, tape = execute(f"_{op}", *inputs, **options)
    actual = execute(f"_{op}_bp", *inputs, tape, *outputs, **options)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours.get(), theirs, rtol=1e-4, atol=1e-5)
