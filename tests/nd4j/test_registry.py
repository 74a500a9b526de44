"""How libnd4j's ops are found and loaded, and what their calls may look like."""

import itertools
import json

import attrs
import numpy as np
import pytest

import opsreg
from opsreg import Sample, TensorSpec, nd4j
from opsreg.conformance import Report, replay
from opsreg.conformance.api import settings_of, with_gradient
from opsreg.conformance.cases.making import declared_dtypes, starting_cases
from opsreg.conformance.runner import run_cases, run_declaration
from opsreg.conformance.subjects import kernel_subjects
from opsreg.core.kernel import CPU, PORTABLE
from opsreg.core.opdef import as_tuple
from opsreg.core.rules import shapes_differ
from opsreg.dispatch.binding import arrange_inputs
from opsreg.graph import Builder, gradients
from opsreg.nd4j.declaring import AREAS
from scripts import nd4j_table
from tests.cli.test_cli import output
from tests.conformance.coverage import cases_of, is_taken
from tests.helpers import assert_same, refused, run_python
from tests.sample_calls import forward_calls, upstream

nd4j.list_ops()
FORMS = [
    op for area in sorted(AREAS) for op in AREAS[area] if op.family == "nd4j" and not op.gradient_of
]
X = np.arange(6.0).reshape(2, 3)


def valid_calls(op, dtype):
    """Those of its samples, or else the first that the kit derives from its patterns."""
    if all(sample.violates for sample in op.samples):
        case = next(starting_cases(op, nd4j.registry, 1))
        op = attrs.evolve(op, samples=(Sample(*case.inputs, **case.attributes),))
    return forward_calls(op, dtype)


def test_areas_load_when_they_are_needed():
    source = """
        import sys, opsreg
        def areas():
            return [name.split(".")[-1] for name in sys.modules if ".nd4j.forms." in name]
        opsreg.execute("relu", [1.0])
        print("opsreg.nd4j" in sys.modules, hasattr(opsreg.ops, "no_such_op"), areas())
        opsreg.execute("l2_loss", [1.0])
        print(areas())
        # A global synonym means the same before and after its op is shadowed.
        print(sys.modules["opsreg.nd4j"].get_op("where").family)
    """
    assert run_python(source).splitlines() == ["False False []", "['losses']", "nd4j"]


def test_the_generated_files_are_current():
    files = nd4j_table.generated_files()
    stale = [p for p, text in files.items() if (nd4j_table.ROOT / p).read_text("utf-8") != text]
    assert not stale, "run python -m scripts.nd4j_table"


def test_shadows_leave_the_global_ops_alone():
    assert nd4j.execute("cumsum", X, i_args=[0, 0]).tolist() == [[0, 1, 3], [6, 10, 15]]
    assert opsreg.execute("cumsum", X, i_args=[0, 0]).tolist() == [[0, 1, 2], [3, 5, 7]]
    assert opsreg.get_op("cumsum") is not nd4j.get_op("cumsum")
    assert opsreg.get_op("gelu") is nd4j.get_op("gelu")


def test_a_name_of_libnd4j_stays_free_for_users(registry):
    assert "conv2d" not in registry and "conv2d" not in [op.name for op in opsreg.list_ops()]
    assert opsreg.execute("square", [3.0], registry=registry) == 9
    opsreg.elementwise(lambda x: x + 1, name="square", registry=registry)
    assert opsreg.execute("square", [3.0], registry=registry) == 4


def test_the_command_line_runs_and_describes_a_form():
    assert "[3, 1, 2]" in output("run roll [1,2,3] i_args=1")
    assert "i_args[8]" in output("describe conv2d")


def test_the_command_line_has_the_forms_that_shadow_built_in_ops():
    assert "sconv2d" in output("list --nd4j") and "sconv2d" not in output("list")
    assert "sconv2d" in [op["name"] for op in json.loads(output("schema --nd4j"))["ops"]]
    assert json.loads(output("schema --nd4j cumsum"))["ops"][0]["family"] == "nd4j"
    assert "Gradient: cumsum_vjp(" in output("describe --nd4j cumsum")
    assert "int8 (2,)" in output("run --nd4j ones_as [1.5,2] d_args=7")


def test_a_form_in_a_graph_has_a_gradient():
    g = Builder()
    x = g.input("x", (3,), "float64")
    graph = gradients(g.build(y=opsreg.ops.segment_prod(x, [0, 0, 1])), "y", ["x"])
    assert opsreg.Session(graph).run({"x": np.array([2.0, 3, 4])})["x.grad"].tolist() == [3, 2, 1]


def test_shapes_are_inferred_with_names():
    x, w = TensorSpec(("N", 3, 8, 8), "float32"), TensorSpec((3, 3, 3, 5), "float32")
    assert opsreg.infer("conv2d", x, w, sh=2, mode=1).shape == ("N", 5, 4, 8)
    square = TensorSpec(("N", "N"), "float32")
    assert nd4j.infer("qr", square) == (square, square)
    assert opsreg.infer("eye", i_args=[10**5]).shape == (10**5, 10**5)


@pytest.mark.parametrize(
    ("name", "others", "arguments", "expected"),
    [
        ("ones_as", [], {"d_args": [7]}, TensorSpec(("N", 3), "int8")),
        ("reduce_sum", [], {"i_args": [1], "t_args": [1.0, 9]}, TensorSpec(("N", 1), "float32")),
        ("slice", [], {"i_args": [0, 1, -1, 2]}, TensorSpec(("N", 2), "float32")),
        ("tanh", [X], {}, TensorSpec(("N", 3), "float32")),
        ("gather", [TensorSpec([2], "float64")], {"i_args": [1]}, TensorSpec(("N", 2), "float32")),
        (
            "concat",
            [TensorSpec(("N", 2), "float32"), TensorSpec((), "float32", value=1.0)],
            {"b_args": [True]},
            TensorSpec(("N", 5), "float32"),
        ),
    ],
)
def test_infer_takes_the_calls_that_execute_takes(name, others, arguments, expected):
    assert nd4j.infer(name, TensorSpec(("N", 3), "float32"), *others, **arguments) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"i_args": [1], "b_args": [True]},
        {"i_args": np.array([-1]), "t_args": [2.5, 9], "d_args": [5]},
        {"i_args": [1.0], "b_args": [1, 0, 0], "t_args": [0]},
        {"axes": [1], "keepdims": True},
    ],
)
def test_arguments_may_lie_in_any_of_their_lists_and_be_surplus(arguments):
    assert nd4j.execute("reduce_sum", X, **arguments).tolist() == [[3], [12]]


def test_inputs_may_be_surplus_and_of_the_other_kind():
    assert_same(nd4j.execute("gather", X, np.float32([1.9]), np.array([[0.0]]), X), X[1:])
    assert_same(nd4j.execute("gather", X, [1.0]), X[1:])
    assert_same(nd4j.execute("tanh", np.int32([0])), np.float32([0]))
    assert nd4j.execute("onehot", [1], i_args=[-1, 2], d_args=[9]).dtype == np.int32
    assert nd4j.execute("reduce_max", X, i_args=[2**31 - 1]) == 5


def test_inputs_that_change_roles():
    assert nd4j.execute("concat", X, X, np.array(1), b_args=[True]).shape == (2, 6)
    assert [y.shape for y in nd4j.execute("split", np.array(1), X, i_args=[3])] == [(2, 1)] * 3
    dxs = nd4j.execute("concat_bp", X[:, :2], X[:, 2:], X, np.int32(1), b_args=[True])
    assert [dx.tolist() for dx in dxs] == [[[0, 1], [3, 4]], [[2], [5]]]
    assert nd4j.execute("bincount", [0, 3], np.array(0), np.array(2)).tolist() == [1, 0]


def test_out_is_written():
    out = np.empty(2)
    assert nd4j.execute("reduce_mean", X, i_args=[1], out=out) is out
    assert out.tolist() == [1, 4]


def test_an_integer_result_goes_to_any_integer_out_that_holds_it():
    values, indices = np.empty((2, 1)), np.empty((2, 1), np.int8)
    assert nd4j.execute("top_k", X, out=(values, indices))[1] is indices
    assert (values.tolist(), indices.tolist()) == ([[2], [5]], [[2], [2]])
    out = np.zeros(2, np.int8)
    assert nd4j.execute("shape_of", X, out=out) is out
    for x, words in [(np.empty((1, 128)), "room for 128"), (np.empty(3), "shape (1,)")]:
        with refused("shape_of: out", words):
            nd4j.execute("shape_of", x, out=out)
    with refused("reduce_sum: out", "float64"):
        nd4j.execute("reduce_sum", X, i_args=[1], out=out)
    assert out.tolist() == [2, 3]


MASK, TWO = np.array([False, True]), np.float32([1, 2])


@pytest.mark.parametrize("function", [nd4j.execute, nd4j.infer])
@pytest.mark.parametrize(
    ("name", "inputs", "arguments", "blamed"),
    [
        ("gather", [X, MASK], {}, "indices"),
        ("gather", [X, [False, True]], {}, "indices"),
        ("scatter_add", [X, MASK, X], {}, "indices"),
        ("embedding_lookup", [X, MASK], {}, "tables_and_ids"),
        ("onehot", [MASK], {"depth": 2}, "indices"),
        ("reduce_sum", [X, MASK], {}, "axes_input"),
        ("concat", [X, X, True], {"b_args": [True]}, "axis"),
        ("toggle_bits", [TWO], {}, "xs"),
        ("bitwise_and", [[1, 2], [1.5, 2]], {}, "y"),
        ("cyclic_shift_bits", [np.int32([1, 2]), TWO], {}, "count"),
        ("bincount", [TWO], {}, "x"),
        ("sgd_updater", [TWO, TWO], {}, "rate_input"),
        ("fill", [[3], TWO], {}, "value_input"),
        ("axpy", [TWO, TWO, TWO], {}, "a_input"),
        ("top_k", [X, TWO], {}, "k_input"),
        ("top_k", [X, np.inf], {}, "k"),
        ("tri", [], {"i_args": [2, -2]}, "columns"),
        ("lin_space", [0.0, 1.0, -2], {}, "count"),
    ],
)
def test_nothing_is_reinterpreted_or_dropped(function, name, inputs, arguments, blamed):
    with refused(f"{name}: ", f": {blamed}: expected") as caught:
        function(name, *inputs, **arguments)
    assert (caught.value.op, caught.value.argument) == (name, blamed)


def test_a_gradient_is_refused_in_its_own_name():
    x, weights, g = np.ones((1, 3, 4, 4)), np.ones((2, 2, 5, 6)), np.ones((1, 6, 3, 3))
    with refused("conv2d_bp: ") as caught:
        opsreg.execute("conv2d_bp", x, weights, g)
    assert caught.value.op == "conv2d_bp"


@pytest.mark.parametrize(
    ("name", "inputs", "arguments", "words"),
    [
        ("conv2dd", [X], {}, "unknown op"),
        ("cast", [X], {"i_args": [2]}, "dtype code"),
        ("reduce_sum", [X], {"i_args": 1}, "a list"),
        ("reduce_sum", [X], {"i_args": [1], "axes": [0]}, "one value"),
        ("gather", [X, np.array([np.nan])], {}, "whole numbers"),
        ("gather", [X, [-1]], {}, "within 2"),
        ("scatter_add", [X, [2], X[:1]], {}, "within 2"),
        ("segment_sum", [X, [1, 0]], {}, "sorted"),
        ("invert_permutation", [[0, 0]], {}, "each position once"),
        ("check_numerics", [[np.inf], "too large"], {}, "too large"),
        ("conv2d", [X, X], {}, "(batch, channels, height, width)"),
        ("maxpool2d", [X[None, None]], {"i_args": [2, 2, 0, 1]}, "1 or more"),
        ("slice", [X], {"i_args": [0, 2, 1, 2]}, "a box within"),
        ("dropout_bp", [X, X], {"i_args": [0], "t_args": [0.5]}, "seed"),
    ],
)
def test_bad_calls_are_refused(name, inputs, arguments, words):
    with refused(name, words):
        nd4j.execute(name, *inputs, **arguments)


def test_every_op_declares_its_shapes_or_takes_any():
    ops = [op for area in AREAS.values() for op in area if not op.gradient_of]
    unchecked = {op.name for op in ops if not (op.shapes or op.constraints)}
    assert unchecked <= {
        "diag",
        "Floor",
        "identity",
        "Log1p",
        "Reciprocal",
        "relu",
        "softplus",
        "softsign",
        "tanh",
    }
    by_constraints = {op.name for op in FORMS if not op.shapes} - unchecked
    assert by_constraints == {
        "bitcast",
        "concat",
        "dynamic_stitch",
        "embedding_lookup",
        "gather_nd",
        "tear",
    }


def test_only_an_op_that_takes_strings_declares_that_it_gives_them():
    def has_strings(parts):
        return any("object" in part.dtypes for part in parts)

    ops = [op for area in AREAS.values() for op in area]
    assert [op.name for op in ops if has_strings(op.outputs) and not has_strings(op.inputs)] == []


def test_outputs_without_a_dtype_rule_have_a_dtype_that_they_declare():
    """A rule is verified in every call."""
    for op in (op for op in FORMS if any(y.name not in op.dtype_of for y in op.outputs)):
        for dtype in ("float16", "float64"):
            for padded, attributes in valid_calls(op, dtype):
                arrays = arrange_inputs(op, [x for x in padded if x is not None])
                specs = as_tuple(opsreg.infer(op, *arrays, **attributes))
                for y, spec in zip(op.outputs, specs, strict=False):
                    assert spec.dtype in y.dtypes, (op.name, y.name)


def test_random_forms_draw_anew_unless_seeded():
    for name, inputs in [("randomuniform", [[64]]), ("random_gamma", [[64], [2.0]])]:
        assert (nd4j.execute(name, *inputs) != nd4j.execute(name, *inputs)).any()
        assert_same(nd4j.execute(name, *inputs, seed=3), nd4j.execute(name, *inputs, seed=3))


@pytest.mark.slow
@pytest.mark.parametrize("op", FORMS, ids=lambda op: op.name)
def test_the_samples_and_their_gradients_have_the_inferred_shapes(op):
    for padded, attributes in valid_calls(op, "float64"):
        arrays = arrange_inputs(op, [x for x in padded if x is not None])
        inferred = as_tuple(opsreg.infer(op, *arrays, **attributes))
        for y, spec in zip(as_tuple(op(*arrays, **attributes)), inferred, strict=True):
            assert y.dtype == spec.dtype and not shapes_differ(y.shape, spec.shape)
        if op.gradient:
            gs = upstream(op, arrays, attributes, "float64")
            found = as_tuple(nd4j.get_op(op.gradient)(*arrays, *gs, **attributes))
            assert {dx.shape for dx in found} <= {x.shape for x in arrays if x is not None}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids=lambda op: op.name)
def test_the_kit_passes_a_form(form):
    """A compiled kernel gets one case. The ops beneath it all go through the kit themselves."""
    settings = settings_of(nd4j.registry, "light", seed=0, tails=True)
    for op in with_gradient(form, nd4j.registry):
        dtypes = sorted(declared_dtypes(op), key=lambda each: each.name != "float32")
        dtype = next(each for each in dtypes if any(cases_of(op, each, "light", settings)))
        results = run_declaration(op, nd4j.registry)
        for kernel in kernel_subjects(op, [CPU], nd4j.registry):
            cases = cases_of(op, dtype, "light", settings)
            if kernel.name != PORTABLE:
                cases = itertools.islice((x for x in cases if is_taken(x, kernel)), 1)
            results += run_cases(op, dtype.name, cases, [kernel], settings)
            assert results[-1].cases, f"no case of {op.name} reaches its {kernel.name} kernel"
        assert Report(tuple(results)).passed, Report(tuple(results))


def test_the_kit_knows_that_a_dtypes_extreme_depends_on_the_dtype():
    """An empty segment holds the lowest float32, and the reference is worked out in float64."""
    inputs = [np.float32([[1], [2]]), np.array([0, 2])]
    replay("unsorted_segment_max", inputs, {"count": 3}, registry=nd4j.registry)
