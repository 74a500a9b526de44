import itertools
import math

import numpy as np
import pytest
from opsreg.kernels.portable.reduce.scans import logcumsumexp

from opsreg import execute
from tests.moving import NOT_NUMPY, draws


def test_cumsum_matches_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape())
        flags = {"exclusive": draw.between(0, 1), "reverse": draw.between(0, 1)}
        draw.compare("CumSum", x, np.int32(draw.axis(x.ndim)), opset=draw.choice(11, 14), **flags)


@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product([False, True], repeat=2)))
def test_cumprod_is_the_product_of_each_prefix(exclusive, reverse):
    x = [2, 3, 0, 5, 7]
    parts = [x[i + exclusive :] if reverse else x[: i + 1 - exclusive] for i in range(len(x))]
    y = execute("cumprod", np.int32(x), exclusive=exclusive, reverse=reverse)
    assert y.tolist() == [math.prod(part) for part in parts]


def test_an_exclusive_sum_never_sees_the_element_itself():
    assert execute("cumsum", np.float32([1, 1e30, np.inf]), exclusive=True)[:2].tolist() == [0, 1]


def test_a_long_sum_does_not_stall():
    assert execute("cumsum", np.ones(5000, np.float16))[-1] == 5000


@pytest.mark.parametrize("xp", [np, NOT_NUMPY], ids=["numpy", "path for cupy"])
def test_logcumsumexp_over_a_wide_range(xp):
    inf, log2 = math.inf, math.log(2)
    x = np.array([[-inf, -inf, -1e3, -1e3, 1e3, 1e3, inf, inf, np.nan, 0]])
    expected = [[-inf, -inf, -1e3, log2 - 1e3, 1e3, 1e3 + log2, inf, inf, np.nan, np.nan]]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(logcumsumexp(xp, x, axis=-1), expected, rtol=1e-15)
