"""Exports the calls that an op's samples give, and runs them in ONNX Runtime."""

import numpy as np
import onnx

import opsreg
from opsreg.conformance.cases.case import forward_of
from opsreg.conformance.cases.making import Cases, declared_dtypes
from opsreg.conformance.cases.recipes import starting_points
from opsreg.conformance.references.evaluation import Evaluator
from opsreg.core.dtypes import as_dtype
from opsreg.core.errors import Undecided
from opsreg.core.opdef import as_tuple
from opsreg.core.registry import GLOBAL
from opsreg.graph import Builder
from opsreg.onnx.exporting import exported, model_of_call
from opsreg.onnx.standard import NoFormError
from tests.onnx.support import assert_same, onnxruntime_session

__all__ = ["NoFormError", "assert_exports", "sample_calls"]

_PRODUCTS_OF_BYTES = ("QLinearConv", "QLinearMatMul", "MatMulInteger")


def sample_calls(op, dtype="float32"):
    """In this dtype if the op has it, or else in one that it has."""
    declared = declared_dtypes(op)
    if not declared:
        return []
    preferred = (dtype, "int64", "uint8", *declared.names)
    cases = Cases(
        op, as_dtype(next(name for name in preferred if name in declared)), Evaluator(GLOBAL)
    )
    recipes = starting_points(forward_of(op))
    return [case for i, recipe in enumerate(recipes) if (case := cases.valid(recipe, i))]


def _with_open_batch(case, opset):
    """The first axis of each input is of unknown size, as in most real graphs."""
    g, feeds, values = Builder(), {}, []
    for position, (part, x) in enumerate(zip(case.slots, case.inputs, strict=True)):
        if x is None or part.host:
            values.append(x)
        else:
            feeds[f"x{position}"] = np.array(x, order="C")
            values.append(g.input(f"x{position}", (None, *x.shape[1:])[: x.ndim], x.dtype))
    try:
        outputs = as_tuple(g.op(case.op, *values, **case.attributes))
    except Undecided:
        raise NoFormError("the number of its outputs depends on the batch") from None
    return exported(g.build(*outputs), opset), feeds


def _with_constant_weights(model, feeds):
    """ONNX Runtime's option for exact products of bytes reaches only weights that are constants."""
    if not any(node.op_type in _PRODUCTS_OF_BYTES for node in model.graph.node):
        return model, feeds
    model = onnx.ModelProto.FromString(model.SerializeToString())
    first, *others = (each.name for each in model.graph.input)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[x], x) for x in others)
    del model.graph.input[1:]
    return model, {first: feeds[first]}


def run_in_onnxruntime(model, feeds):
    model, feeds = _with_constant_weights(model, feeds)
    return onnxruntime_session(model, optimize=True).run(None, feeds)


def assert_exports(case, opset=None, open_batch=False, run=run_in_onnxruntime):
    if open_batch:
        model, feeds = _with_open_batch(case, opset)
    else:
        model, feeds = model_of_call(case.op, case.inputs, case.attributes, opset=opset)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} <= {"", "ai.onnx.ml"}
    expected = as_tuple(opsreg.execute(case.op, *case.inputs, kernel="portable", **case.attributes))
    actual = run(model, feeds)
    if case.op.random:
        assert [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]
    else:
        tolerance = 2e-2 if any(x.dtype == np.float16 for x in case.arrays) else 1e-4
        assert_same(actual, expected, tolerance, tolerance / 10)
