"""The conformance kit, onnx's node cases and real models on the device."""

import attrs
import numpy as np
import pytest

import opsreg
from opsreg.conformance import Report
from opsreg.conformance.api import settings_of, with_gradient
from opsreg.conformance.cases.making import declared_dtypes
from opsreg.conformance.runner import run_cases
from opsreg.conformance.subjects import kernel_subjects
from opsreg.core.kernel import Device
from opsreg.core.registry import GLOBAL
from tests.conformance.coverage import cases_of
from tests.onnx.classifiers import classifier
from tests.onnx.support import check_case, expected_failures, node_cases

from .emulation import STATE

pytestmark = pytest.mark.usefixtures("many_kernels")

OPS = [op.name for op in opsreg.list_ops() if not (op.cpu_only or op.gradient_of)]
ON_TENSOR_CORES = [
    *("matmul", "einsum", "grouped_matmul", "matmul_low_bit", "conv", "conv_transpose"),
    *("attention", "rnn", "gru", "lstm"),
]
SHARES = 16


@pytest.mark.parametrize("op", OPS)
def test_conformance(op):
    if STATE.installed:
        pair = with_gradient(opsreg.get_op(op), GLOBAL)
        report = Report(tuple(result for each in pair for result in _light_results(each)))
    else:
        report = opsreg.conformance.check(op, devices=["cuda"])
    assert report.passed, str(report)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", ON_TENSOR_CORES)
def test_16_bit_products_round_once(op, dtype):
    pair = with_gradient(opsreg.get_op(op), GLOBAL)
    report = Report(tuple(result for each in pair for result in _light_results(each, dtype)))
    assert report.passed, str(report)


def _light_results(op, wanted="float32"):
    """Each layout costs the compiler a build, and its own tests try them all."""
    settings = settings_of(None, "light", seed=0, tails=True)
    dtype = min(declared_dtypes(op), key=lambda each: each.name != wanted)
    cases = cases_of(op, dtype, "light", settings)
    if op.formula or op.definition:
        cases = (attrs.evolve(case, layouts=("C",) * len(case.inputs)) for case in cases)
    return run_cases(op, dtype.name, cases, kernel_subjects(op, [Device("cuda")], GLOBAL), settings)


@pytest.mark.parametrize("share", range(SHARES))
def test_onnx_node_cases(share):
    failures = {}
    for name, case in _chosen_node_cases()[share::SHARES]:
        if failure := _failure(case):
            failures[name] = failure
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())


def _chosen_node_cases():
    """The emulation runs one of the expanded cases that have the same operators and dtypes."""
    chosen, excused = {}, expected_failures()
    for name, case in node_cases().items():
        if name in excused:
            continue
        key = name
        if STATE.installed and "_expanded" in name:
            graph = case.model.graph
            dtypes = (each.type.tensor_type.elem_type for each in graph.input)
            key = frozenset(node.op_type for node in graph.node), frozenset(dtypes)
        chosen.setdefault(key, (name, case))
    return list(chosen.values())


def _failure(case):
    try:
        check_case(case, device="CUDA")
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
