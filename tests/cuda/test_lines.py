"""The kernel for lines, through softmax and layer_norm."""

import numpy as np
import pytest

import opsreg
from opsreg.core.dtypes import FLOATS

from .emulation import STATE
from .support import LAYOUTS, activity, assert_close, assert_matches_cpu, normal, upload

OPS = ["softmax", "log_softmax", "softmax_bp", "log_softmax_bp", "layer_norm"]
# Teams of one thread, part of a warp, several warps, and a line of several tiles.
SHAPES = [
    ((5, 1), 1),
    ((130, 7), 1),
    ((9, 64), 1),
    ((5, 333), 1),
    ((2, 1100), 1),
    ((1, 16_400), 1),
    ((3, 5, 7), 1),
    ((70, 33), 0),
    ((1100, 2), 0),
]


def call(op, shape, axis, dtype="float32"):
    x = normal(shape, dtype)
    if op == "layer_norm":
        along = (shape[axis],) + (1,) * (len(shape) - 1 - axis)
        return (x, normal(along, dtype, 1), normal(along, dtype, 2)), {"axes": (axis,)}
    return ((x, normal(shape, dtype, 1)) if op.endswith("_bp") else (x,)), {"axis": axis}


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
@pytest.mark.parametrize("op", OPS)
def test_every_kind_of_team(op, shape, axis, monkeypatch):
    arrays, attributes = call(op, shape, axis)
    for backwards in (False, True):
        monkeypatch.setattr(STATE, "backwards", backwards)
        assert_matches_cpu(op, *arrays, slack=2, **attributes)


@pytest.mark.parametrize("dtype", FLOATS.names)
@pytest.mark.parametrize("op", OPS)
def test_one_launch_in_every_dtype(op, dtype):
    arrays, attributes = call(op, (3, 72), 1, dtype)
    assert_matches_cpu(op, *arrays, slack=2, **attributes)
    arrays = list(map(upload, arrays))
    assert activity(lambda: opsreg.execute(op, *arrays, **attributes)) == (1, False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", ["softmax", "softmax_bp", "layer_norm"])
def test_any_layout_is_at_most_four_launches(op, layout):
    arrays, attributes = call(op, (3, 72), 1)
    assert_matches_cpu(op, *arrays, layouts=(layout,), slack=2, **attributes)
    arrays = [upload(each, layout) for each in arrays]
    out = upload(normal((3, 72)), layout)
    launches, waited = activity(lambda: opsreg.execute(op, *arrays, out=out, **attributes))
    assert 1 <= launches <= 4
    assert not waited


@pytest.mark.parametrize("op", OPS)
def test_in_place(op):
    arrays, attributes = call(op, (4, 700), 1)
    x, *rest = map(upload, arrays)
    opsreg.execute(op, x, *rest, out=x, **attributes)
    assert_close(x, opsreg.execute(op, *arrays, kernel="portable", **attributes), 2)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_special_values_stay_in_their_own_line(op):
    inf = np.inf
    x = [[0, -inf, 1], [-inf, -inf, -inf], [inf, 0, 1], [np.nan, 0, 1], [1e4, 0, 9999]]
    assert_matches_cpu(op, np.array(x, np.float32))


@pytest.mark.parametrize(("offset", "scale"), [(1e5, 1), (0, 1e30), (7, 0)])
def test_layer_norm_neither_cancels_nor_overflows(offset, scale):
    x = normal((3, 100)) * np.float32(scale) + np.float32(offset)
    assert_matches_cpu("layer_norm", x, normal(100, seed=1), epsilon=0)
