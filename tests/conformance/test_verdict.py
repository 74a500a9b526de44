"""What a report says about its references, and about the cases that did not run."""

import attrs
import numpy as np
import pytest

import opsreg
from opsreg import OpError, Sample, ops
from opsreg.conformance import check, iter_cases, replay
from opsreg.core.registry import BUILTINS, registered_kernels
from tests.conformance import sound

QUICK = {"dtypes": ["float32"], "effort": "light"}


def failed_checks(report):
    return {failure.check for failure in report.failures}


def running_sum(x):
    y, total = np.empty_like(x), 0
    for index, each in enumerate(x):
        y[index] = total = total + each
    return y


def declare_scan(registry, kernel, **options):
    samples = [Sample((5, 2))]
    return opsreg.declare(
        "scan", inputs=["x"], kernel=kernel, samples=samples, registry=registry, **options
    )


@pytest.mark.parametrize("name", ["matmul", "gather", "grouped_matmul_bp"])
def test_a_wrong_portable_kernel_is_not_its_own_reference(name, monkeypatch):
    op = opsreg.get_op(name)
    assert check(op, **QUICK).passed  # which loads its kernels

    def wrong(kernel):
        def bind(call, device):
            run = kernel.bind(call, device)
            return run and (
                lambda inputs, outs: tuple(np.asarray(y + 1) for y in run(inputs, None))
            )

        return attrs.evolve(kernel, bind=bind)

    monkeypatch.setitem(BUILTINS._kernels, op, list(map(wrong, registered_kernels(BUILTINS, op))))
    BUILTINS._forget_plans()
    try:
        results = check(op, **QUICK).results
    finally:
        BUILTINS._forget_plans()
    assert [x.status for x in results if (x.op, x.kernel) == (name, "portable")] == ["failed"]


def test_without_a_reference_an_op_is_only_self_consistent(registry):
    declare_scan(registry, lambda x: x.cumsum(0) + 1)
    report = check("scan", registry=registry, **QUICK)
    assert report.passed
    assert "self-consistent" in str(report)
    assert (report.results[-1].reference, report.results[-1].max_ulp) == ("self-consistent", None)

    report = check("scan", registry=registry, reference=running_sum, **QUICK)
    assert failed_checks(report) == {"values"}
    with pytest.raises(AssertionError, match="values"):
        exec(report.failures[0].snippet, {"registry": registry})


def test_a_declared_reference_gives_a_figure(registry):
    declare_scan(registry, lambda x: x.cumsum(0), reference=running_sum)
    result = check("scan", registry=registry, **QUICK).results[-1]
    assert (result.status, result.reference) == ("passed", "independent")
    assert 0 < result.max_ulp < 8


def test_a_reference_that_never_works_fails_the_report(registry):
    declare_scan(registry, lambda x: x.cumsum(0))
    report = check("scan", registry=registry, reference=lambda x: x.cumsum(), **QUICK)
    assert failed_checks(report) == {"reference"}


def test_a_definition_is_judged_by_its_text(registry):
    @opsreg.define(samples=[Sample((3, 4), (4, 5))], registry=registry)
    def dense(x, w):
        return ops.tanh(ops.matmul(x, w))

    report = check(dense, registry=registry, **QUICK)
    assert report.passed, report
    assert {(x.op, x.reference) for x in report.results if x.dtype} == {
        ("dense", "independent"),
        ("dense_bp", "differences"),
    }
    assert not check(dense, lambda x, w: np.tanh(x @ w) + 1e-3, registry=registry, **QUICK)


def test_a_definition_that_reduces_is_judged_by_its_text_even_where_squares_overflow():
    def rms_norm(x, gain, axes, epsilon):
        return x / np.sqrt(np.mean(x * x, axes, keepdims=True) + epsilon) * gain

    def is_small(x, gain, **attributes):
        return 0 < x.size < 200

    report = check("rms_norm", rms_norm, ["float32"], where=is_small)
    assert failed_checks(report) == {"overflow"}
    assert (report.results[0].reference, report.results[0].unreferenced) == ("independent", 0)


def test_a_formula_of_integers_is_judged_by_its_text(registry):
    opsreg.elementwise(
        lambda x, y: x * y - 3, name="mine", dtypes="int32", derivative=False, registry=registry
    )
    report = check("mine", effort="light", registry=registry)
    assert {(x.status, x.reference) for x in report.results if x.dtype} == {
        ("passed", "independent")
    }


def test_rounding_has_no_tolerance_at_a_tie():
    with pytest.raises(AssertionError, match="values"):
        replay("rint", [np.array([2.5], np.float32)], implementation=lambda x: np.floor(x + 0.5))


@pytest.mark.slow
def test_a_slope_that_is_wrong_only_far_from_zero(registry):
    def slope(x):
        return opsreg.formula.where(abs(x) > 100, 0, 2 * x)

    opsreg.elementwise(lambda x: x * x, name="sq", derivative=slope, registry=registry)
    report = check("sq_bp", dtypes=["float32"], registry=registry, where=lambda x, g: x.size < 999)
    assert failed_checks(report) == {"gradient"}


def test_sizes_of_a_users_op_grow_together_and_indices_with_them(registry):
    def shapes_fit(table, rows, scales):
        return (table.rank, rows.rank) == (2, 1) and scales.shape == (2 * table.shape[1],)

    def lookup(table, rows, scales):
        seen.append((*table.shape, rows.max(initial=0)))
        return table[rows] * scales[::2]

    seen = []
    op = opsreg.declare(
        "lookup",
        inputs=["table", opsreg.Input("rows", "int64"), "scales"],
        constraints=[shapes_fit],
        infer=lambda table, rows: opsreg.TensorSpec((*rows.shape, table.shape[1]), table.dtype),
        kernel=lambda table, rows, scales: (table[rows] * scales[::2]).astype(table.dtype),
        samples=[Sample((4, 3), np.array([3, 0]), (6,))],
        registry=registry,
    )
    assert check(op, lookup, ["float32"], registry=registry).passed
    assert {63, 64, 65} <= {width for _, width, _ in seen}
    assert any(2**16 < last < height for height, _, last in seen)
    assert any(height * width > 2**20 for height, width, _ in seen)


def test_indices_that_decide_an_outputs_size_do_not_grow():
    def note(x, ids, *_, **__):
        largest.append(ids.max(initial=0))

    largest = []
    check("segment_reduce", np.copy, ["float32"], where=note)
    assert len(largest) > 50
    assert max(largest) < 100


def test_a_kernel_that_no_case_reaches_fails_the_report(registry):
    def usable(x):
        return x.shape == (11, 13, 2)

    opsreg.register_kernel("tanh", np.tanh, name="narrow", usable=usable, registry=registry)
    report = check("tanh", registry=registry, **QUICK)
    assert (report.passed, report.unreached) == (False, ["narrow of tanh"])
    assert check("tanh", registry=registry, samples=[Sample((11, 13, 2))], **QUICK).passed


def test_unsupported_cases_are_counted_and_never_passed():
    def vectors(x):
        if x.ndim != 1 or x.dtype != np.float32:
            raise NotImplementedError
        return np.tanh(x)

    report = check("tanh", vectors, ["float32", "float64"], effort="light")
    assert report.passed
    assert [each.status for each in report.results] == ["passed", "unsupported"]
    assert all(each.unsupported for each in report.results)
    assert "unsupported" in report.summary
    assert not check("tanh", vectors, ["float64"], effort="light").passed


def test_cases_can_be_filtered_and_their_values_limited():
    def naive(x):
        return np.log1p(np.exp(x))

    assert not check("softplus", naive, **QUICK).passed
    assert check("softplus", naive, ranges={"x": (-30, 30)}, **QUICK).passed
    assert check("softplus", naive, where=lambda x: (abs(x) < 30).all(), **QUICK).passed
    assert not check("softplus", naive, where=lambda x: False, **QUICK).passed


@pytest.mark.parametrize(
    "options",
    [
        {"ranges": {"z": (0, 1)}},
        {"ranges": {"x": (1, 0)}},
        {"where": 1},
        {"reference": "numpy"},
        {"samples": [Sample((2, 3), axis=5)]},
        {"samples": [3]},
    ],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(OpError):
        check("softmax", **options)


def test_any_order_of_ties_passes_but_no_index_twice():
    def top_k(indices):
        return lambda x, k, **_: (np.array([5, 5], x.dtype), np.array(indices))

    inputs = [np.array([5.0, 1, 5, 5]), np.array(2)]
    replay("top_k", inputs, implementation=top_k([3, 0]))
    for indices in ([3, 3], [0, 1], [0, 4]):
        with pytest.raises(AssertionError, match="values"):
            replay("top_k", inputs, implementation=top_k(indices))


def test_an_unblocked_sum_and_a_huge_angle_raise_no_alarm():
    x = np.random.default_rng(0).standard_normal(2**20, np.float32)
    replay("reduce_sqnorm", [x], implementation=lambda x, _, **__: (x * x).cumsum()[-1])
    angles = np.array([1e15, -3e15], np.float32)
    replay("sin", [angles], implementation=lambda x: np.sin(x % np.float32(2 * np.pi)))


def test_the_iterator_gives_answers_that_tell_right_from_wrong():
    examples = list(iter_cases("softmax", ["float32"], effort="light"))
    assert len(examples) > 4
    assert all(x.accepts(sound.softmax(*x.inputs, **x.attributes)) for x in examples)
    finite = [x for x in examples if x.inputs[0].size and np.isfinite(x.inputs[0]).all()]
    assert not any(x.accepts(sound.softmax(*x.inputs, **x.attributes) * 1.0001) for x in finite)


def test_a_definition_that_only_moves_must_be_exact():
    x = np.float32([1.5, -2.25, 3])
    replay("flip", [x], implementation=lambda x, axes: x[::-1].copy())
    with pytest.raises(AssertionError, match="values"):
        replay("flip", [x], implementation=lambda x, axes: x[::-1] * np.float32(1 + 2**-21))


def test_a_definition_that_checks_its_data_is_judged_by_its_text():
    def step(*inputs, **attributes):
        return opsreg.execute("adam_step", *inputs, kernel="portable", **attributes)

    report = check("adam_step", step, **QUICK)
    assert (report.passed, report.results[0].reference) == (True, "independent")
