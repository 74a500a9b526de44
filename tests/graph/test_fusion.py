"""The passes that fuse and rewrite nodes: each alone, and then all on random graphs."""

import importlib
import math

import numpy as np
import pytest

import opsreg
from opsreg import OpError, Session
from opsreg.graph import Builder
from opsreg.graph.passes import PASSES
from tests.helpers import slow


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def ops_left(graph, feeds, *passes):
    """The ops that run with only these passes, once the results are seen to be unchanged."""
    session = Session(graph, skip=set(PASSES) - {*passes, "remove_dead_nodes"})
    expected = Session(graph, optimize=False).run(feeds)
    for name, actual in session.run(feeds).items():
        np.testing.assert_allclose(actual, expected[name], rtol=1e-5, atol=1e-5, strict=True)
    return [timing.op for timing in session.profile(feeds)]


@pytest.fixture
def g():
    return Builder()


@pytest.fixture
def x(g):
    return g.input("x", ("N", 4, 300))


FEEDS = {"x": normal(3, 4, 300)}


def test_a_chain_with_a_fork_is_one_formula(g, x):
    shared = g.lrelu(x * 2, alpha=0.3)
    y = g.prelu(g.tanh(shared) + g.elu(shared, alpha=0.5), normal(4), shared_axes=(2,))
    assert ops_left(g.build(y), FEEDS, "fuse_formulas") == ["multiply+lrelu+tanh+elu+add+prelu"]


def test_a_stored_byte_is_widened_by_its_reader(g, x):
    byte = g.cast(g.reduce_max(x), dtype="uint8")
    graph = g.build(x * g.cast(byte, dtype="float32"), g.expand_dims(byte, [0]))
    assert "cast+multiply" in ops_left(graph, FEEDS, "fuse_formulas")


def test_a_value_that_something_else_reads_is_another_output(g, x):
    kept = g.exp(g.tanh(x))
    graph = g.build(g.cumsum(kept), g.softmax(kept) + 1)
    assert ops_left(graph, FEEDS, "fuse_formulas") == ["tanh+exp+softmax+add", "cumsum"]


def test_many_live_values_stay_in_a_group_that_few_arrays_enter_and_leave(g, x):
    terms = [g.tanh(x * (k + 2)) for k in range(30)]
    assert len(ops_left(g.build(sum(terms[1:], terms[0])), FEEDS, "fuse_formulas")) == 1


def test_a_path_that_leaves_a_group_does_not_come_back(g, x):
    kept = g.tanh(x)
    graph = g.build(g.relu(kept) + g.cumsum(kept))
    assert ops_left(graph, FEEDS, "fuse_formulas") == ["tanh+relu", "cumsum", "add"]


def test_reductions_that_drop_their_axes_fuse_with_what_follows(g, x):
    spread = g.reduce_max(x, axes=1) - g.reduce_mean(x, axes=1)
    graph = g.build(g.reduce_sum(x * spread[:, None], axes=(1, 2)))
    assert ops_left(graph, FEEDS, "fuse_formulas") == ["max+mean+subtract+multiply+sum", "squeeze"]


def test_one_input_aligned_in_two_ways(g):
    x, vector = g.input("x", (20, 9, 9)), g.input("vector", (9,))
    y = g.biasadd(g.biasadd(x, vector, channels_first=True), vector) * vector
    feeds = {"x": normal(20, 9, 9), "vector": normal(9)}
    assert ops_left(g.build(y), feeds, "fuse_formulas") == ["biasadd+biasadd+multiply"]


def test_fused_nodes_still_check_their_constraints(g):
    x = g.input("x", (None, None))
    session = Session(g.build(g.tanh(g.prelu_broadcast(x, normal(5)))))
    with pytest.raises(OpError, match="prelu_broadcast: slope"):
        session.run({"x": normal(2, 1)})


def test_a_users_kernel_is_not_fused_away():
    registry = opsreg.Registry()
    opsreg.register_kernel("tanh", np.negative, name="mine", registry=registry)
    g = Builder(registry=registry)
    graph = g.build(y=g.tanh(g.input("x", (3,))) * 2)
    assert Session(graph).run({"x": np.float32([1, 2, 3])})["y"].tolist() == [-2, -4, -6]


def test_fetching_from_the_middle_of_a_fusion(g, x):
    session = Session(g.build(y=g.tanh(g.relu(x * 2, name="middle"))))
    session.run(FEEDS)
    middle = session.run(FEEDS, fetch=["middle"])["middle"]
    np.testing.assert_array_equal(middle, np.maximum(2 * FEEDS["x"], 0))


@pytest.mark.parametrize("shape", [(70,), (4, 1), (3, 4, 70), (3, 1, 70), ()])
@pytest.mark.parametrize("weights", [(300, 70), (3, 300, 70)])
def test_a_products_epilogue_with_any_operand(g, x, shape, weights):
    y = g.gelu(normal(*shape, seed=2) - x @ (normal(*weights, seed=1) / 17))
    left = ops_left(g.build(y), FEEDS, "fuse_formulas", "fuse_epilogues")
    assert left == ["matmul+subtract+gelu"]


def test_an_epilogue_that_turns_out_to_widen_the_product(g, x):
    graph = g.build(x @ normal(300, 70) + normal(5, 1, 70))
    assert ops_left(graph, {"x": normal(1, 4, 300) / 17}, "fuse_epilogues") == ["matmul+add"]


@pytest.mark.parametrize(("filters", "group"), [(8, 1), (8, 2), (4, 4)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_batch_norm_and_a_residual_join_a_convolution(g, x, filters, group, has_bias):
    weights, bias = normal(filters, 4 // group, 3), normal(filters) if has_bias else None
    y = g.conv(x, weights, bias, pads=(1, 1), group=group)
    y = g.batch_norm(y, *(normal(filters, seed=seed) ** 2 + 1 for seed in range(4)))
    graph = g.build(g.relu(y + normal(3, filters, 300, seed=5)))
    left = ops_left(graph, FEEDS, "fuse_formulas", "fuse_epilogues")
    assert left == ["conv+batch_norm+add+relu"]


def test_weights_that_are_fed_are_read_anew_each_run(g, x):
    session, weights = Session(g.build(y=x @ g.input("w", (300, 16)))), normal(300, 16)
    before = session.run({**FEEDS, "w": weights})["y"]
    weights *= 2
    np.testing.assert_array_equal(session.run({**FEEDS, "w": weights})["y"], 2 * before)


def test_a_new_size_compiles_nothing(g):
    x = g.input("x", ("N", "length", 16))
    scores = g.softmax(g.gelu(x @ normal(16, 16)) @ g.transpose(x, perm=(0, 2, 1)) / 4)
    session = Session(g.build(g.layer_norm(scores @ x + x, normal(16))))
    session.run({"x": normal(2, 3, 16)})
    compiled = importlib.import_module("opsreg.kernels.cpu.jit.compiler")._kernels
    before = len(compiled)
    for shape in [(1, 2, 16), (2, 2, 16), (5, 7, 16), (3, 300, 16)]:
        session.run({"x": normal(*shape)})
    assert len(compiled) == before


def spelt_out_layer_norm(g, x, epsilon=1e-5, second_axes=(-1,)):
    centred = x - g.reduce_mean(x, axes=(2,), keepdims=True)
    variance = g.reduce_mean(g.rational_pow(centred), axes=second_axes, keepdims=True)
    return centred / g.sqrt(epsilon + variance)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_spelt_out_layer_norm_is_one_kernel(g, x, steps):
    y = spelt_out_layer_norm(g, x)
    y = g.multiply(normal(300), y) if steps else y
    y = y + normal(4, 1) if steps == 2 else y
    assert len(ops_left(g.build(y), FEEDS, "fuse_formulas")) == 1


@pytest.mark.parametrize(("divisor", "is_gelu"), [(math.sqrt(2), True), (1.4142, False)])
def test_gelu_is_recognised_by_its_constants(g, x, divisor, is_gelu):
    graph = g.build(0.5 * x * (1 + g.erf(x / divisor)))
    assert ("erf" not in ops_left(graph, FEEDS, "rewrite_gelu")) == is_gelu


def random_graph(random):
    """Every value is (N, 6, 40) and stays moderate, so that rounding errors stay small."""
    g = Builder()

    def weights(*shape):
        return normal(*shape, seed=random.integers(1000)) / np.float32(math.prod(shape[:1]))

    steps = [
        lambda a, b: g.op(str(random.choice(["tanh", "relu", "elu", "sigmoid", "identity"])), a),
        lambda a, b: g.op(str(random.choice(["add", "subtract", "maximum"])), a, b),
        lambda a, b: a * g.tanh(b),
        lambda a, b: a * 1 + weights(6, 1),
        lambda a, b: a * (g.erf(a / math.sqrt(2)) + 1) * 0.5,
        lambda a, b: a @ weights(40, 40),
        lambda a, b: g.conv(a, weights(6, 6, 3), weights(6), pads=(1, 1)),
        lambda a, b: g.prelu(a, weights(6), shared_axes=(2,)),
        lambda a, b: spelt_out_layer_norm(g, a, epsilon=0.5) * weights(40),
        lambda a, b: g.softmax(a, axis=1),
        lambda a, b: g.transpose(g.transpose(a, perm=(1, 2, 0)), perm=(2, 0, 1)),
        lambda a, b: g.reshape(g.reshape(a, [-1]), g.shape_of(b)),
    ]
    values = [g.input(name, ("N", 6, 40)) for name in "ab"]
    for _ in range(random.integers(3, 25)):
        operands = (values[-min(random.geometric(0.5), len(values))] for _ in "ab")
        values.append(steps[random.integers(len(steps))](*operands))
    return g.build(last=values[-1], other=values[random.integers(len(values))])


@pytest.mark.parametrize("seed", [*range(4), *slow(*range(4, 40))])
def test_optimised_and_plain_runs_agree_and_share_no_memory(seed):
    graph = random_graph(np.random.default_rng(seed))
    session, plain = Session(graph), Session(graph, optimize=False)
    seen, kept = list(graph.constants.values()), []
    for batch in (1, 7, 7):
        feeds = {name: normal(batch, 6, 40, seed=len(seen) + ord(name)) for name in "ab"}
        feeds["a"][-1, 2, 3] = np.nan if batch > 1 else 0
        seen += feeds.values()
        expected = plain.run(feeds)
        for name, actual in session.run(feeds).items():
            assert not any(np.shares_memory(actual, other) for other in seen)
            seen.append(actual)
            kept.append((actual, expected[name]))
    for actual, expected in kept:  # after the later runs, which must not have written to them
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("pads", "value", "mode", "window", "is_folded"),
    [
        ([0, 0, 0, 2, 0, 0, 1, 3], None, "constant", {"pads": (1, 0, 0, 1)}, True),
        ([0, 0, 0, 0, 0, 0, 1, 1], 0.0, "constant", {"auto_pad": "VALID", "strides": (2, 2)}, True),
        ([0, 0, 1, 1, 0, 0, 1, 1], None, "constant", {"auto_pad": "SAME_UPPER"}, False),
        ([0, 0, 1, 1, 0, 0, 1, 1], 0.5, "constant", {}, False),
        ([0, 0, 1, 2, 0, 0, 3, 1], None, "reflect", {}, False),
        ([0, 0, -1, 1, 0, 0, 1, 1], None, "constant", {}, False),
        ([1, 0, 1, 1, 0, 0, 1, 1], None, "constant", {}, False),
    ],
)
def test_a_convolution_takes_in_only_a_border_of_zeros(g, pads, value, mode, window, is_folded):
    """The first convolution leaves its channels last, which a pad that stays must keep."""
    image = opsreg.ops.conv(g.input("x", (2, 3, 9, 10)), normal(16, 3, 1, 1))
    padded = opsreg.ops.pad(image, pads, None if value is None else np.float32(value), mode=mode)
    graph = g.build(y=opsreg.ops.conv(padded, normal(16, 16, 3, 3) / 12, **window), image=image)
    feeds = {"x": normal(2, 3, 9, 10)}
    assert ("pad" not in ops_left(graph, feeds, "fold_pads")) == is_folded


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("channels", [8, 20])
def test_a_pad_keeps_channels_last(mode, channels):
    x = normal(2, 9, 10, channels).transpose(0, 3, 1, 2)
    widths = [(0, 0), (0, 0), (1, 2), (3, 0)]
    y = opsreg.ops.pad(x, widths, mode=mode)
    np.testing.assert_array_equal(y, np.pad(x, widths, mode))
    assert y.strides[1] == y.itemsize


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_resize_keeps_channels_last_and_its_bits(mode):
    x = normal(2, 19, 10, 20).transpose(0, 3, 1, 2)
    y = opsreg.ops.resize(x, [2, 20, 12, 23], mode=mode)
    np.testing.assert_array_equal(y, opsreg.ops.resize(x.copy(), [2, 20, 12, 23], mode=mode))
    assert y.strides[1] == y.itemsize
