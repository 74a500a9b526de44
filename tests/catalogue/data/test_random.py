import numpy as np
import pytest
from onnx import TensorProto
from opsreg.kernels.portable import pieces
from scipy import stats

from opsreg import OpError, Session, execute
from opsreg.core.draws import drawing_from
from opsreg.core.dtypes import as_dtype
from opsreg.graph import Builder, gradients
from opsreg.onnx import load, save
from tests.helpers import FLOATS, assert_same, normal, on_both_kernels
from tests.memory import with_peak
from tests.onnx.support import one_node, parse, run
from tests.sample_data import assert_identical

MANY = np.zeros(20_000, "f4")
UNLIKELY = 1e-4


@pytest.mark.parametrize(
    ("op_type", "attributes", "distribution"),
    [
        ("RandomUniform", {"low": -2.0, "high": 3.0}, stats.uniform(-2, 5)),
        ("RandomNormal", {"mean": 1.0, "scale": 4.0}, stats.norm(1, 4)),
    ],
)
def test_distributions(op_type, attributes, distribution):
    (y,) = run(one_node(op_type, shape=[len(MANY)], seed=3.0, **attributes))
    like = one_node(f"{op_type}Like", MANY, seed=0.5, dtype=TensorProto.DOUBLE, **attributes)
    (z,) = run(like, MANY)
    assert (y.dtype, z.dtype, y.shape, z.shape) == ("f4", "f8", MANY.shape, MANY.shape)
    assert min(stats.kstest(each, distribution.cdf).pvalue for each in (y, z)) > UNLIKELY


@pytest.mark.parametrize("op", ["random_uniform", "random_normal"])
def test_only_a_seed_repeats_a_result(op):
    assert_identical(execute(op, [8], seed=-1), execute(op, [8], seed=-1))
    assert (execute(op, [8], seed=1) != execute(op, [8], seed=2)).any()
    assert (execute(op, [8]) != execute(op, [8])).any()


def test_a_model_neither_folds_nor_merges_random_nodes():
    model = parse("""g () => (float[8] y) {
        a = RandomNormal<shape=[8]>()
        b = RandomNormal<shape=[8]>()
        y = Sub(a, b)
    }""")
    assert run(model)[0].any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_uniform_numbers_are_not_rounded_up_to_high(dtype):
    y = execute("random_uniform", [len(MANY)], low=1, high=2, dtype=dtype, seed=0).astype("f4")
    assert y.min() >= 1 and y.max() < 2


def test_bernoulli_gives_one_with_probability_p():
    p = MANY[:, None] + np.array([0, 0.2, 1], "f4")
    (y,) = run(one_node("Bernoulli", p, seed=1.0, dtype=TensorProto.BOOL), p)
    never, some, always = y.sum(axis=0).tolist()
    assert (y.dtype, never, always) == (bool, 0, len(p))
    assert stats.binomtest(some, len(p), 0.2).pvalue > UNLIKELY


def test_multinomial_follows_the_softmax():
    odds = np.array([[0, 1, 2, 0, 5, 0], [3, 0, 0, 1, 1, 3]]) / 8
    with np.errstate(divide="ignore"):
        logits = np.log(odds) + 1000
    (y,) = run(one_node("Multinomial", logits, sample_size=len(MANY), seed=1.0), logits)
    for row, expected in zip(y, odds * len(MANY), strict=True):
        counts, possible = np.bincount(row, minlength=6), expected > 0
        assert not counts[~possible].any()
        assert stats.chisquare(counts[possible], expected[possible]).pvalue > UNLIKELY
    with pytest.raises(OpError, match="logits"):
        execute("multinomial", np.array([[0, np.nan]]))


def test_dropout_in_training():
    inputs = MANY + 3, np.array(0.25, "f4"), np.array(True)
    y, mask = run(one_node("Dropout", *inputs, outputs=2, seed=5), *inputs)
    assert_identical(y, np.where(mask, 4, 0).astype("f4"))
    assert stats.binomtest(int(mask.sum()), len(MANY), 0.75).pvalue > UNLIKELY


@pytest.mark.parametrize("constants", [(), (2,)])
def test_dropout_ignores_its_ratio_outside_training(constants):
    inputs = np.arange(3, dtype="f4"), np.array(1, "f4"), np.array(False)
    y, mask = run(one_node("Dropout", *inputs, outputs=2, constants=constants), *inputs)
    assert_identical(y, inputs[0])
    assert mask.tolist() == [True] * 3


@pytest.mark.parametrize(("opset", "dtype"), [(7, "float32"), (10, "bool")])
def test_the_mask_of_old_opsets(opset, dtype):
    x = np.arange(3, dtype="f4")
    _, mask = run(one_node("Dropout", x, outputs=2, opset=opset), x)
    assert_identical(mask, np.ones(3, dtype))


@on_both_kernels
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_seeded_dropout_and_its_gradient_use_numpys_stream(kernel, dtype):
    for seed, (size, ratio) in enumerate([(1, 0.5), (37, 0.1), (1024, 0.9), (70_001, 0.3)], -2):
        x, options = normal((size, 2), dtype)[:, 0], {"seed": seed, "kernel": kernel}
        kept = np.random.RandomState(seed % 2**32).uniform(size=size) >= ratio
        wide = x.astype("f8" if dtype == "float64" else "f4")
        expected = (wide * kept / (1 - ratio)).astype(dtype)
        y, mask = execute("dropout", x, np.array(ratio), **options)
        assert_same(mask, kept)
        assert_same(y, expected)
        assert_same(execute("dropout_bp", y, np.array(ratio), x, **options), expected)


@on_both_kernels
def test_the_last_bit_of_a_draw_counts(kernel):
    draw = np.random.RandomState(3).uniform()
    for ratio, is_kept in ((draw, True), (np.nextafter(draw, 1), False)):
        assert (
            execute("dropout", [1.0], np.array(ratio), seed=3, kernel=kernel)[1].item() is is_kept
        )


@on_both_kernels
def test_dropout_without_a_seed_never_repeats_itself(kernel):
    x = np.full((2, 2**17), 3, np.float32)
    (y, mask), (_, other) = (execute("dropout", x, np.array(0.25), kernel=kernel) for _ in range(2))
    assert_same(y, np.where(mask, 4, 0).astype("f4"))
    # Each bound is over ten standard deviations away.
    assert abs(mask.mean() - 0.75) < 0.01
    for a, b in ((mask, other), mask, (mask[:, 1:], mask[:, :-1])):
        assert abs((a == b).mean() - 0.625) < 0.015


@pytest.mark.parametrize("size", [50, 5001])
def test_the_gradient_in_a_graph_uses_the_mask_that_was_drawn(size, tmp_path):
    g = Builder()
    x = g.input("x", (size,))
    y, _ = g.op("dropout", x, np.array(0.5))
    save(gradients(g.build(y=y, loss=y * y), "loss", ["x"]), tmp_path / "graph.onnx")
    session, masks = Session(load(tmp_path / "graph.onnx")), set()
    for _ in range(3):
        results = session.run({"x": np.ones(size, np.float32)})
        assert_same(results["x.grad"], 4 * results["y"])
        masks.add(results["y"].tobytes())
    assert len(masks) == 3


@on_both_kernels
def test_a_lone_gradient_needs_a_seed_unless_nothing_is_dropped(kernel):
    x = np.float32([1, 2])
    with pytest.raises(OpError, match="seed: expected the forward call's"):
        execute("dropout_bp", x, x, kernel=kernel)
    assert_same(execute("dropout_bp", x, x, training=np.array(False), kernel=kernel), x)


@pytest.mark.parametrize("scratch", [3, 25, 2**19])
def test_drawing_in_pieces_follows_one_stream(scratch, monkeypatch):
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", scratch)
    shape, u = np.array([5, 7]), np.random.RandomState(4).uniform(size=(5, 7))
    normals = np.random.RandomState(4).normal(size=(5, 7))
    assert_same(execute("random_uniform", shape, dtype="float64", seed=4), u)
    assert_same(execute("random_normal", shape, seed=4), normals.astype("f4"))
    assert_same(execute("bernoulli", np.full((5, 7), 0.5), dtype="bool", seed=4), u < 0.5)
    classes = execute("multinomial", np.zeros((5, 4)), sample_size=7, seed=4)
    assert_same(classes, (4 * u).astype("i4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "x", "options"),
    [
        ("random_uniform", np.array([2**24]), {"dtype": "float16"}),
        ("random_normal", np.array([2**25]), {"dtype": "float16"}),
        ("bernoulli", np.broadcast_to(np.float16(0), 2**24), {"dtype": "bool"}),
        ("multinomial", np.broadcast_to(np.float16(0), (1, 2**24)), {}),
        ("multinomial", np.zeros((1, 2)), {"sample_size": 2**23}),
    ],
)
def test_draws_keep_the_memory_bound(op, x, options):
    y, peak = with_peak(lambda: execute(op, x, **options))
    assert peak <= 4 * (x.nbytes + y.nbytes) + 2**26


def with_key(number, op, *inputs, **options):
    return drawing_from(np.random.default_rng(number), lambda: execute(op, *inputs, **options))


def test_a_word_is_the_documented_hash_of_the_key_and_the_position():
    def mixed(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    second, first = divmod(int.from_bytes(np.random.default_rng(1).bytes(8)), 2**32)
    words = np.array([mixed((mixed(i ^ first) + second) % 2**32) for i in range(99)])
    for kernel in ("portable", "cpu"):
        _, mask = with_key(1, "dropout", np.ones((9, 11)).T, np.array(0.375), kernel=kernel)
        assert_same(mask.ravel(), words >= 3 * 2**29)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op", "attributes", "distribution"),
    [
        ("random_uniform", {"low": -2.0, "high": 3.0}, stats.uniform(-2, 5)),
        ("random_normal", {"mean": 1.0, "scale": 4.0}, stats.norm(1, 4)),
    ],
)
def test_draws_without_a_seed(op, attributes, distribution, dtype):
    y, portable, other = (
        with_key(key, op, [2**16], dtype=dtype, kernel=kernel, **attributes)
        for key, kernel in [(0, "cpu"), (0, "portable"), (1, "cpu")]
    )
    np.testing.assert_allclose(y, portable, atol=64 * np.finfo(dtype).eps, rtol=0)
    assert stats.kstest(y, distribution.cdf).pvalue > UNLIKELY
    cells = (distribution.cdf([y, other]) * 16).astype(int).clip(0, 15)
    pairs = [cells, *(cells[0].reshape(-1, 2, lag).swapaxes(0, 1) for lag in (1, 2, 256, 2**15))]
    for a, b in pairs:
        assert stats.chisquare(np.bincount((a * 16 + b).ravel(), minlength=256)).pvalue > UNLIKELY


@on_both_kernels
def test_choices_without_a_seed(kernel):
    p = MANY[:, None] + np.float32([0, 0.2, 1, np.nan])
    never, some, always, nan = with_key(0, "bernoulli", p, dtype="int8", kernel=kernel).sum(axis=0)
    assert (never, always, nan) == (0, len(p), 0)
    assert stats.binomtest(some, len(p), 0.2).pvalue > UNLIKELY
    y = with_key(0, "multinomial", np.log([[1, 2, 5]]), sample_size=8000, kernel=kernel)
    assert stats.chisquare(np.bincount(y[0]), [1000, 2000, 5000]).pvalue > UNLIKELY
    y = with_key(0, "random_uniform", [len(p)], low=1, high=2, dtype="bfloat16", kernel=kernel)
    assert (y.min(), y.max()) == (1, 2 - 2**-7)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("shape", [(), (0, 2), (40,)])
def test_dropout_of_narrow_floats_and_few_elements(shape, seed):
    x = np.full(shape, 3, as_dtype("float8_e4m3fn"))
    y, mask = execute("dropout", x, np.array(0.25), seed=seed)
    assert_identical(y, np.where(mask, 4, 0).astype(x.dtype))
