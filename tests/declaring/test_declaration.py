"""Users' own ops: declarations, constraints, shape rules and kernels."""

import functools

import numpy as np
import pytest

import opsreg
from opsreg import Attribute, Input, Mismatch, OpError, Output, Sample, TensorSpec, execute
from tests.helpers import assert_same, refused


@pytest.fixture
def declare(registry):
    """Declares the op "mine", and gives the function that runs it."""

    def declare(**options):
        defaults = {"inputs": ["x"], "kernel": lambda x, /, **attributes: x}
        opsreg.declare("mine", registry=registry, **{**defaults, **options})
        return functools.partial(execute, "mine", registry=registry)

    return declare


def test_a_declaration_and_one_numpy_function(declare, registry):
    run = declare(
        inputs="data",
        attributes=[Attribute("axis", "axis", -1, position="i0")],
        along="axis",
        kernel=np.cumsum,
        gradient=lambda data, g, axis: np.flip(np.flip(g, axis).cumsum(axis), axis),
    )
    assert_same(run([[1, 2], [3, 4]], i_args=[0]), np.array([[1.0, 2], [4, 6]]))
    assert_same(execute("mine_bp", [0, 0], [1, 2], registry=registry), np.array([3.0, 2]))
    assert opsreg.get_op("mine_bp", registry=registry).along == "axis"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": ["x", "x"]}, "repeated"),
        ({"inputs": ["out"]}, "reserved"),
        ({"inputs": ["xp"]}, "reserved"),
        ({"attributes": [Attribute("violates", "int", 0)]}, "reserved"),
        ({"inputs": []}, "infer"),
        ({"kernel": "relu"}, "a function"),
        ({"outputs": []}, "an output"),
        ({"infer": lambda xx: xx}, "Did you mean 'x'?"),
        ({"outputs": [Output("y", overwrites="z")]}, "'z'"),
        ({"along": "x"}, "along"),
        ({"reads_out": "beta"}, "'beta'"),
        ({"inputs": [Input("x", np.int32)], "gradient": True}, "float"),
    ],
)
def test_a_faulty_declaration_is_refused(options, cause, declare, registry):
    with refused("cannot declare 'mine'", cause):
        declare(**options)
    assert "mine" not in registry


@pytest.mark.parametrize("name", ["name", "self", "op", "inputs", "function", "class", "a b"])
def test_an_attribute_may_have_an_awkward_name(name, declare, registry):
    run = declare(
        attributes=[Attribute(name, "float")],
        samples=[Sample((2,), **{name: 1})],
        kernel=lambda x, /, **attributes: x * attributes[name],
        gradient=lambda x, g, /, **attributes: g * attributes[name],
    )
    assert run(2, **{name: 3}) == 6
    assert execute("mine_bp", 2, 1, registry=registry, **{name: 3}) == 3


def test_a_constraint_names_itself_and_stops_the_kernel(declare):
    def is_vector(x):
        if x.rank != 1:
            raise Mismatch("x", "rank 1", f"rank {x.rank}")

    run = declare(constraints=[is_vector], kernel=lambda x: pytest.fail("the kernel ran"))
    with refused("mine: x: expected rank 1, got rank 2 [is_vector]") as caught:
        run([[1.0]])
    error = caught.value
    assert (error.op, error.argument, error.constraint) == ("mine", "x", "is_vector")


def test_a_constraint_may_return_false(declare):
    def is_vector(x):
        """x is a vector."""
        return x.rank == 1

    run = declare(constraints=[is_vector])
    assert run([1.0]) == 1
    with refused("mine: x: expected that x is a vector", "(1, 1)", "[is_vector]"):
        run([[1.0]])


@pytest.mark.parametrize("part", ["constraints", "infer", "kernel"])
def test_a_bug_in_users_code_keeps_its_type_and_names_the_op(part, declare):
    def faulty(x):
        return x.shape[5]

    with pytest.raises(IndexError) as caught:
        declare(**{part: [faulty] if part == "constraints" else faulty})([1.0])
    assert "op 'mine'" in caught.value.__notes__[0]
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda x: x.shape, "TensorSpec"),
        (lambda x: [x, x], "TensorSpec"),
        (lambda x: TensorSpec((-1,), x.dtype), "(-1,)"),
    ],
)
def test_a_shape_rule_that_gives_the_wrong_thing(rule, cause, declare):
    with refused("mine:", cause):
        declare(infer=rule)([1.0])


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x: None, "NoneType"),
        (lambda x: x.astype("float32"), "got float32"),
        (lambda x: x[:1], "got float64 (1,)"),
        (lambda x: (x, x), "got 2"),
    ],
)
def test_a_kernel_that_returns_the_wrong_thing_writes_nothing(kernel, cause, declare):
    out = np.zeros(2)
    with refused("mine: kernel 'portable' must return", cause):
        declare(kernel=kernel)([1.0, 2.0], out=out)
    assert not out.any()


def test_a_kernel_can_refuse_its_data(declare):
    def kernel(x):
        raise OpError("x is singular")

    with refused("mine: x is singular"):
        declare(kernel=kernel)([1.0])


@pytest.mark.parametrize(
    "kernel", [lambda x: x, lambda x: x[::-1], lambda x: np.broadcast_to(1.0, x.shape)]
)
def test_a_result_is_the_callers_own(kernel, declare):
    x = np.ones(3)
    y = declare(kernel=kernel)(x)
    y[0] = 5
    assert (x.tolist(), y.tolist()) == ([1, 1, 1], [5, 1, 1])


def test_no_floating_point_warning_leaks(declare):
    with np.errstate(all="raise"):
        assert declare(kernel=lambda x: 1 / x)([0.0]) == np.inf
        assert execute("cube", np.float16([6e4])) == np.inf
        assert execute("lrelu", np.float32([-1]), alpha=1e300) == -np.inf
        assert execute("biasadd", np.float16([1]), np.float16([6e4])) == 6e4
        assert execute("prelu_broadcast", np.float16([-1]), 1e10) == -np.inf


def test_a_registered_kernel_runs_where_it_is_usable(registry):
    def run(size, **options):
        return execute("relu", np.ones(size), registry=registry, **options)[0]

    assert run(2) == 1
    opsreg.register_kernel(
        "relu",
        lambda x, cutoff: x + 1,
        name="pairs",
        usable=lambda x: x.size == 2,
        registry=registry,
    )
    assert [run(2), run(3), run(2, kernel="portable"), execute("relu", np.ones(2))[0]] == [
        2,
        1,
        1,
        1,
    ]
    with refused("'pairs' cannot run"):
        run(3, kernel="pairs")
    with refused("Did you mean 'pairs'?"):
        run(2, kernel="pair")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "replace=True"),
        ({"name": "cpu"}, "replace=True"),
        ({"name": "new", "device": "gpu"}, "'cuda'"),
        ({"name": "new", "usable": lambda y: True}, "'y'"),
    ],
)
def test_a_faulty_kernel_registration(options, cause, registry):
    with refused("relu", cause):
        opsreg.register_kernel("relu", lambda x, cutoff: x, registry=registry, **options)


def test_an_op_without_a_kernel(declare):
    with refused("mine: it has no kernel for cpu"):
        declare(kernel=None)([1.0])
