"""`opsreg.define` and `opsreg.ops`, against NumPy and differences in float64."""

import inspect

import numpy as np
import pytest

import opsreg
from opsreg import Input, OpError, TensorSpec, ops
from opsreg.graph import Builder, gradients


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def by_differences(function, inputs, upstream):
    """The gradient of sum(output * g) over all outputs, for each input."""

    def total(values):
        outputs = function(*values)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return sum((y * g).sum() for y, g in zip(outputs, upstream, strict=True))

    results = [np.zeros_like(x) for x in inputs]
    for x, dx in zip(inputs, results, strict=True):
        for index in np.ndindex(x.shape):
            sides = []
            for step in (1e-6, -1e-6):
                moved = x.copy()
                moved[index] += step
                sides.append(total([moved if each is x else each for each in inputs]))
            dx[index] = (sides[0] - sides[1]) / 2e-6
    return results


@pytest.fixture
def add_rms_norm(registry):
    @opsreg.define(registry=registry)
    def add_rms_norm(x, residual, gain, *, epsilon=1e-5):
        h = x + residual
        return h / ops.sqrt(ops.reduce_mean(h * h, axes=(-1,), keepdims=True) + epsilon) * gain, h

    return add_rms_norm


def numpy_add_rms_norm(x, residual, gain, epsilon=1e-5):
    h = x + residual
    return h / np.sqrt((h * h).mean(-1, keepdims=True) + epsilon) * gain, h


@pytest.mark.parametrize("kernel", ["portable", "cpu"])
def test_two_outputs_and_their_gradient(add_rms_norm, registry, kernel):
    inputs = [random(3, 5), random(3, 5, seed=1), random(5)]
    upstream = [random(3, 5, seed=2), random(3, 5, seed=3)]
    for y, expected in zip(
        add_rms_norm(*inputs, kernel=kernel), numpy_add_rms_norm(*inputs), strict=True
    ):
        np.testing.assert_allclose(y, expected, rtol=1e-13)
    found = opsreg.execute("add_rms_norm_bp", *inputs, *upstream, registry=registry, kernel=kernel)
    for dx, expected in zip(
        found, by_differences(numpy_add_rms_norm, inputs, upstream), strict=True
    ):
        np.testing.assert_allclose(dx, expected, atol=1e-7)


def test_a_later_upstream_gradient_is_optional(add_rms_norm, registry):
    inputs, g = [random(3, 5), random(3, 5, seed=1), random(5)], random(3, 5, seed=2)
    found = opsreg.execute("add_rms_norm_bp", *inputs, g, registry=registry)
    for dx, expected in zip(
        found, by_differences(numpy_add_rms_norm, inputs, [g, 0 * g]), strict=True
    ):
        np.testing.assert_allclose(dx, expected, atol=1e-7)


def test_names_of_dimensions_survive(add_rms_norm, registry):
    x = TensorSpec(("N", "T", 8), "float16")
    assert opsreg.infer(add_rms_norm, x, x, TensorSpec((8,), "float16")) == (x, x)

    @opsreg.define(registry=registry)
    def pairs(x, *, parts):
        batch, width = x.shape
        return ops.reshape(x, (batch, parts, width // parts)) * width**-0.5

    assert opsreg.infer(pairs, TensorSpec(("N", 6), "float32"), parts=2).shape == ("N", 2, 3)
    assert opsreg.infer(pairs, TensorSpec(("N", "W"), "float32"), parts=2).shape == ("N", 2, None)


def test_in_a_graph_with_gradients(add_rms_norm, registry):
    g = Builder(registry=registry)
    x, gain = g.input("x", ("N", 5), "float64"), g.input("gain", (5,), "float64")
    y, h = add_rms_norm(x, ops.tanh(x), gain)
    graph = gradients(g.build(y=y * h), "y", ["x", "gain"])
    inputs = [random(3, 5), random(5)]
    found = opsreg.Session(graph).run(dict(zip(["x", "gain"], inputs, strict=True)))

    def whole(x, gain):
        return np.multiply(*numpy_add_rms_norm(x, np.tanh(x), gain))

    for name, expected in zip(
        ["x", "gain"], by_differences(whole, inputs, [np.ones((3, 5))]), strict=True
    ):
        np.testing.assert_allclose(found[f"{name}.grad"], expected, atol=1e-7)


def test_optional_variadic_and_integer_inputs(registry):
    @opsreg.define(registry=registry, inputs=[Input("rows", "int64")])
    def picked(table, rows, bias=None):
        return table[rows] if bias is None else table[rows] + bias

    @opsreg.define(registry=registry)
    def product(*xs):
        return ops.reduce_prod(ops.concat(*(x[None] for x in xs)), axes=0)

    table = np.arange(6.0).reshape(3, 2)
    assert picked(table, [2, 2]).tolist() == [[4, 5], [4, 5]]
    assert picked(table, [0], [10, 20]).tolist() == [[10, 21]]
    dtable = opsreg.execute("picked_bp", table, [2, 2], np.ones((2, 2)), registry=registry)
    assert dtable.tolist() == [[0, 0], [0, 0], [2, 2]]
    assert product([2.0], [3.0], [4.0]) == 24
    assert opsreg.execute("product_bp", [2.0], [3.0], [1.0], registry=registry) == (3, 2)
    with pytest.raises(OpError, match=r"^picked: in its definition: gather: indices"):
        picked(table, [3])


def test_an_integer_output_takes_no_upstream_gradient(registry):
    @opsreg.define(registry=registry)
    def best(x):
        return ops.argmax(x, axis=-1), ops.reduce_max(x, axes=-1)

    assert opsreg.execute("best_bp", [1.0, 5.0], 2.0, registry=registry).tolist() == [0, 2]


def test_a_gradient_of_its_own(registry):
    @opsreg.define(registry=registry, gradient=lambda x, g: g * (abs(x) < 2).astype(g.dtype))
    def rounded(x):
        return ops.rint(x)

    @opsreg.define(registry=registry)
    def twice(x):
        return 2 * rounded(x)

    assert twice([0.75, 3.25]).tolist() == [2, 6]
    assert opsreg.execute("twice_bp", [0.75, 3.25], [1, 1], registry=registry).tolist() == [2, 0]


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1],
        np.s_[-1, :, 0],
        np.s_[..., ::2],
        np.s_[:, ::-1],
        np.s_[None, 1:, None, -2],
        np.s_[:, 5:0:-2],
        np.s_[:, -9::-1],
        np.s_[..., [3, 0]],
        np.s_[1:, np.array([[0], [2]])],
        np.s_[np.int64(0), ..., None],
    ],
)
def test_subscripts_are_numpys(registry, index):
    x = random(2, 3, 4)
    cut = opsreg.define(lambda x: x[index], name="cut", registry=registry)
    np.testing.assert_array_equal(cut(x), x[index], strict=True)
    assert not np.shares_memory(cut(x), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x**2 + x**-0.5 + x**1.7 + 2**x) % 3,
        lambda x: (-x // 0.3) + abs(-x).T.T,
        lambda x: ((x > 1) & ~(x >= 2) | (x == x) ^ (x != 1)).astype(x.dtype),
    ],
)
def test_operators_are_numpys(registry, function):
    x = np.array([[0.5, 1.0, 1.75, 2.5]])
    np.testing.assert_allclose(opsreg.define(function, name="f", registry=registry)(x), function(x))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if ops.reduce_sum(x) > 0 else -x, "ops.select"),
        (lambda x: x * float(ops.reduce_sum(x)), "ops.select"),
        (lambda x: np.exp(x), "opsreg.ops"),
        (lambda x: np.stack([x, x]), "opsreg.ops"),
        (lambda x: x.tolist(), "opsreg.ops"),
        (lambda x: ops.softmax(x, axis=3), "softmax: axis"),
        (lambda x: ops.sofmax(x), "softmax"),
        (lambda x: x[2], "position from -2 to 1"),
        (lambda x: "text", "return values"),
    ],
)
def test_a_fault_names_the_outer_op_and_what_to_do(registry, function, advice):
    outer = opsreg.define(function, name="outer", registry=registry)
    with pytest.raises(OpError, match=f"^outer: .*{advice}") as caught:
        outer(np.ones(2))
    assert caught.value.op == "outer"


SETTINGS = {"offset": 1.0}


def offset():
    return SETTINGS["offset"]


@pytest.mark.parametrize("declare", [opsreg.define, opsreg.elementwise])
def test_an_op_means_what_it_meant_when_declared(registry, declare, monkeypatch):
    scale = 2.0

    def function(x, *, flip=False):
        return (-x if flip else x) * scale + offset()

    op = declare(function, registry=registry)
    scale = 3.0
    monkeypatch.setitem(SETTINGS, "offset", 5.0)
    assert op(np.ones(3)).tolist() == [3] * 3
    assert op(np.ones(2), flip=True).tolist() == [-1] * 2
    assert opsreg.execute("function_bp", [1.0], [1.0], flip=True, registry=registry) == -2


def test_replacing_a_callee_leaves_a_definition_alone(registry):
    outer = opsreg.define(lambda x: ops.relu(x), name="outer", registry=registry)
    opsreg.elementwise(lambda x: abs(x), name="relu", registry=registry, replace=True)
    assert outer([-2.0]) == 0
    assert opsreg.execute("outer_bp", [-2.0], [1.0], registry=registry) == 0


def test_ops_are_functions_with_signatures():
    assert list(inspect.signature(ops.layer_norm).parameters)[:4] == ["x", "gain", "bias", "axes"]
    assert ops.lrelu.__doc__ == opsreg.get_op("lrelu").doc
    assert ops.lrelu([-4, 2], alpha=0.25).tolist() == [-1, 2]
    assert "prelu_bp" in dir(ops)
    assert not hasattr(ops, "no_such_op")


def test_handles_of_a_builder_still_compare_as_handles():
    g = Builder()
    a, b = g.input("a", (2,)), g.input("b", (2,))
    assert a in [b, a] and a != b and a not in [b, None] and {a: 1}[a] == 1
    feeds = {"a": np.float32([1, 2]), "b": np.float32([1, 3])}
    assert opsreg.Session(g.build(y=a == b)).run(feeds)["y"].tolist() == [True, False]


def test_a_mask_stays_a_mask_in_the_gradient(registry):
    @opsreg.define(registry=registry, inputs=[Input("mask", ["bool", "float64"])])
    def masked(x, mask):
        return ops.select(mask, x, 0) if mask.dtype == bool else x + mask

    dx, dmask = opsreg.execute("masked_bp", [1.0, 2], [True, False], [3.0, 4], registry=registry)
    assert (dx.tolist(), dmask.tolist()) == ([3, 0], [0, 0])


@pytest.mark.parametrize("size", [4, 4000])
def test_a_step_runs_on_a_users_kernel_at_any_size(size, registry):
    opsreg.register_kernel("tanh", np.negative, name="mine", registry=registry)
    twice = opsreg.define(lambda x: 2 * ops.tanh(x), name="twice", registry=registry)
    assert (twice(np.ones(size, np.float32)) == -2).all()


def test_a_starred_parameter_takes_the_attributes_that_are_spelt_out(registry):
    given = [opsreg.Attribute("scale", "float", 2.0), opsreg.Attribute("shift", "float", 1.0)]

    @opsreg.define(registry=registry, attributes=given)
    def affine(x, **settings):
        return x * settings["scale"] + settings["shift"]

    assert affine([3.0], shift=0.5).tolist() == [6.5]
    with pytest.raises(OpError, match="'settings' must be a plain positional parameter"):
        opsreg.define(lambda x, **settings: x, name="unstated", registry=registry)
