"""What `check` promises, beside finding faults."""

import mpmath
import numpy as np
import pytest

import opsreg
from opsreg import Mismatch, OpError, Sample
from opsreg.conformance import check, replay
from opsreg.conformance.cases.case import LAYOUTS, place
from opsreg.conformance.references.intervals import Leaves, exact_values, kinks
from opsreg.formula import where
from opsreg.formula.expr import apply, input_at
from tests.conformance import sound


def failed_checks(report):
    return {failure.check for failure in report.failures}


def inputs_seen(**options):
    seen = []
    check(
        "tanh",
        lambda x: seen.append(x.tobytes()) or np.tanh(x),
        "float32",
        effort="light",
        **options,
    )
    return seen


def test_the_seed_decides_the_cases():
    assert inputs_seen() == inputs_seen() != inputs_seen(seed=1)


def test_every_kernel_of_the_op_and_of_its_gradient_is_run():
    report = check("lrelu", dtypes=[np.float32], devices="cpu", effort="light")
    ran = {(each.op, each.kernel) for each in report.results if each.status == "passed"}
    assert ran >= {(op, kernel) for op in ("lrelu", "lrelu_bp") for kernel in ("cpu", "portable")}
    assert {"gradient", "in_place", "out", "values"} <= set(report.results[-1].checks)


def test_a_failure_is_cut_down_to_one_element():
    report = check("tanh", lambda x: np.where(x > 3, 1, np.tanh(x)), ["float32"], tails=False)
    (failure,) = report.failures
    (x,) = failure.inputs
    assert x.size == 1
    assert failure.actual == 1
    np.testing.assert_allclose(failure.expected, np.tanh(x), rtol=1e-6)


def test_a_lost_tail_can_be_accepted_but_not_cancellation_near_zero():
    def tanh_bp(x, g):
        return g * (1 - np.tanh(x) ** 2)

    def elu(x, alpha):
        return np.where(x > 0, x, alpha * (np.exp(x) - 1))

    assert failed_checks(check("tanh_bp", tanh_bp, ["float32"])) == {"tails"}
    assert check("tanh_bp", tanh_bp, ["float32"], tails=False).passed
    assert failed_checks(check("elu", elu, ["float32"], tails=False)) == {"values"}


def test_a_wrong_derivative_is_found_from_the_forward_op(registry):
    opsreg.elementwise(lambda x: x * x, name="sq", derivative=lambda x: x, registry=registry)
    report = check("sq", dtypes=["float32"], effort="light", registry=registry)
    assert failed_checks(report) == {"gradient"}


def test_differences_leave_out_values_whose_squares_underflow(registry):
    opsreg.elementwise(lambda x: opsreg.formula.sqrt(x * x), name="rooted", registry=registry)
    options = {"registry": registry, "where": lambda x, *_: x.size < 999}
    report = check("rooted", dtypes=["float32", "float64"], **options)
    assert report.passed, str(report)


@pytest.mark.parametrize("name", ["fast", "portable"])
def test_a_registered_kernel_is_not_its_own_reference(registry, name):
    def doubled(x, axis):
        return 2 * sound.softmax(x, axis)

    opsreg.register_kernel("softmax", doubled, name=name, registry=registry, replace=True)
    report = check("softmax", dtypes=["float32"], effort="light", registry=registry)
    assert [each.kernel for each in report.results if each.failures] == [name]
    with pytest.raises(AssertionError, match="values"):
        exec(report.failures[0].snippet, {"registry": registry})


def test_a_kernel_must_refuse_the_data_that_the_reference_refuses(registry):
    opsreg.register_kernel(
        "gather", lambda x, i, axis: x.take(i, axis, mode="clip"), name="clips", registry=registry
    )
    with pytest.raises(AssertionError, match="refusal"):
        replay("gather", [np.ones(3), np.array([7])], kernel="clips", registry=registry)


def test_a_run_without_cases_does_not_pass(registry):
    opsreg.declare("bare", inputs=["x"], registry=registry)
    assert not check("bare", registry=registry).passed
    opsreg.register_kernel("bare", np.copy, usable=lambda: False, registry=registry)
    report = check("bare", registry=registry)
    assert {each.status for each in report.results} == {"skipped"}
    assert not report
    assert not check("tanh", np.tanh, dtypes=[]).passed
    assert not check("tanh", devices=[]).passed


def test_a_dtype_that_was_asked_for_cannot_be_skipped(registry):
    opsreg.declare("bare", inputs=["x"], registry=registry)
    opsreg.register_kernel("bare", np.copy, usable=lambda x: x.dtype == "f4", registry=registry)
    assert check("bare", effort="light", registry=registry).passed
    report = check("bare", dtypes=["float32", "float64"], effort="light", registry=registry)
    assert failed_checks(report) == {"cases"}


def test_constraints_and_samples_are_held_to_each_other(registry):
    def never_refuses(x):
        pass

    def is_a_vector(x):
        if x.rank != 1:
            raise Mismatch("x", "rank 1", x.rank)

    opsreg.declare(
        "strict",
        inputs=["x"],
        kernel=lambda x: x + x,
        constraints=[never_refuses, is_a_vector],
        samples=[Sample((3,)), Sample((3, 3))],
        registry=registry,
    )
    messages = [
        each.message for each in check("strict", effort="light", registry=registry).failures
    ]
    assert len(messages) == 2
    assert "sample 1 should be accepted, but is refused by is_a_vector" in messages[0]
    assert "never_refuses" in messages[1]


@pytest.mark.parametrize(
    "options",
    [
        {"dtypes": ["int8"]},
        {"dtypes": ["floaty"]},
        {"devices": ["tpu"]},
        {"effort": "heavy"},
        {"seed": -1},
        {"implementation": "np.tanh"},
    ],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(OpError):
        check("tanh", **options)


def test_each_layout_has_its_own_strides_and_the_same_values():
    x = np.broadcast_to(np.arange(12.0).reshape(3, 4), (2, 3, 4)).copy()
    views = [place(x, layout, np).view for layout in LAYOUTS]
    assert all(np.array_equal(view, x) for view in views)
    assert len({view.strides for view in views}) == len(LAYOUTS)


def test_kinks_are_read_from_comparisons():
    x = input_at(0)
    assert {-1.5, 7.25} <= set(kinks([where(2 * x + 3 > 0, where(x < 7.25, x, 0), 1)], 1, []))


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        *((name, getattr(mpmath, name)) for name in ("exp", "expm1", "tanh", "erf", "sigmoid")),
        ("normal_cdf", mpmath.ncdf),
    ],
)
def test_the_reference_agrees_with_mpmath(kind, function):
    x = np.array([-9.5, -1.25, -1e-9, 3e-5, 0.75, 20])
    (values,) = exact_values([apply(kind, input_at(0))], Leaves([x.astype(np.longdouble)], []))
    with mpmath.workdps(40):
        expected = [float(function(each)) for each in x.tolist()]
    np.testing.assert_allclose(values.astype(float), expected, rtol=2e-14)


def declare_pair(registry, gradient):
    """An integer output lies between two differentiable ones."""
    opsreg.declare(
        "pair",
        inputs=["x"],
        outputs=["y", opsreg.Output("positive", "int64"), "h"],
        infer=lambda x: [x, opsreg.TensorSpec(x.shape, "int64"), x],
        kernel=lambda x: (np.sin(x), (x > 0).astype("int64"), x * x),
        gradient=gradient,
        differentiable=["y", "h"],
        registry=registry,
    )
    return check("pair", dtypes=["float64"], effort="light", registry=registry)


def test_every_upstream_gradient_counts_and_a_later_one_may_be_absent():
    def right(x, g, g_h):
        return g * np.cos(x) + (0 if g_h is None else 2 * x * g_h)

    assert declare_pair(opsreg.Registry(), right).passed
    report = declare_pair(opsreg.Registry(), lambda x, g, g_h: g * np.cos(x))
    assert failed_checks(report) == {"gradient"}
    report = declare_pair(opsreg.Registry(), lambda x, g, g_h: g * np.cos(x) + 2 * x * g_h)
    assert failed_checks(report) == {"exception"}
