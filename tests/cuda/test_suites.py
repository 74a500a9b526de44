"""The conformance kit, onnx's node cases and real models on the device."""

import numpy as np
import pytest

import opsreg
from opsreg.conformance.cases.making import declared_dtypes
from opsreg.core.registry import GLOBAL
from tests.onnx.classifiers import classifier
from tests.onnx.support import check_case, node_cases

from .emulation import STATE

pytestmark = pytest.mark.usefixtures("many_kernels")

OPS = [op.name for op in opsreg.list_ops() if not (op.cpu_only or op.gradient_of)]
SHARES = 16


@pytest.mark.parametrize("op", OPS)
def test_conformance(op):
    dtypes = [dtype.name for dtype in declared_dtypes(opsreg.get_op(op), GLOBAL)]
    one = "float32" if "float32" in dtypes else dtypes[0]
    options = {"effort": "light", "dtypes": [one]} if STATE.installed else {}
    report = opsreg.conformance.check(op, devices=["cuda"], **options)
    assert report.passed, str(report)


@pytest.mark.parametrize("share", range(SHARES))
def test_onnx_node_cases(share):
    failures = {}
    for name, case in list(node_cases().items())[share::SHARES]:
        # Only what passes on the CPU is asked of the GPU. tests/onnx covers the rest.
        if _failure(case, "CPU") is None and (failure := _failure(case, "CUDA")):
            failures[name] = failure
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())


def _failure(case, device):
    try:
        check_case(case, device=device)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


@pytest.mark.parametrize("name", ["resnet50", "shufflenet", "inception_v2"])
def test_a_classifier(cupy, name):
    if STATE.installed:
        pytest.skip("not verified without a GPU: whole classifiers, which take too long")
    random = np.random.default_rng(0)
    graph = opsreg.onnx.load(classifier(name, random))
    (image,) = set(graph.inputs) - set(graph.defaults)
    session, x = opsreg.Session(graph), random.standard_normal((1, 3, 224, 224), np.float32)
    expected = session.run({image: x})
    for output, actual in session.run({image: cupy.asarray(x)}).items():
        scale = np.abs(expected[output]).max()
        np.testing.assert_allclose(actual.get(), expected[output], 0, 1e-4 * scale)
