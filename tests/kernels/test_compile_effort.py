"""LLVM's whole pipeline is kept for the formulas that it makes quicker."""

import numpy as np
import pytest
from opsreg.kernels.cpu.fusion import jobs
from opsreg.kernels.cpu.jit import compiler

import opsreg
from tests.helpers import normal

pytestmark = pytest.mark.skipif(
    not compiler.host_is_supported(), reason="no compiled CPU kernels here"
)


@pytest.mark.parametrize(("columns", "expected"), [(1, False), (41, True)])
def test_the_logarithm_of_a_broadcast_base_is_worth_hoisting(columns, expected, monkeypatch):
    asked = []

    def noting(*arguments, quickly):
        asked.append(quickly)
        return compiler.native_kernel(*arguments, quickly=quickly)

    monkeypatch.setattr(jobs, "native_kernel", noting)
    base, power = abs(normal((3, columns))), normal((3, 41), seed=1)
    y = opsreg.execute("pow", base, power, kernel="cpu", registry=opsreg.Registry())
    np.testing.assert_allclose(y, base.astype(float) ** power, rtol=1e-6)
    assert asked == [expected]
