"""Convolution, its transpose and fold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from opsreg.kernels.portable.nn import windows

import opsreg
from opsreg import OpError, TensorSpec, execute
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.pytorch import assert_matches_pytorch, functional


def line(*values, dtype="float32"):
    return np.array([[values]], dtype)


def random_layer(rng, transposed):
    """Inputs, and the attributes that both directions have. x always holds a window."""
    rank, group = int(rng.integers(1, 4)), int(rng.integers(1, 4))
    kernel, strides, dilations = (rng.integers(1, top, rank) for top in (5, 4, 3))
    image = (kernel - 1) * dilations + rng.integers(1, 5, rank)
    taken, made = rng.integers(1, 4, 2)
    filters = (taken * group, made) if transposed else (made * group, taken)
    shapes = [(rng.integers(1, 3), taken * group, *image), (*filters, *kernel), (made * group,)]
    inputs = [rng.normal(size=shape).astype("f4") for shape in shapes[: rng.integers(2, 4)]]
    return inputs, {"group": group, "strides": strides.tolist(), "dilations": dilations.tolist()}


@pytest.mark.parametrize("seed", range(30))
def test_conv_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    inputs, attributes = random_layer(rng, transposed=False)
    kernel = inputs[1].shape[2:]
    if rng.random() < 0.6:
        attributes["pads"] = rng.integers(0, 4, 2 * len(kernel)).tolist()
    else:
        # ONNX Runtime refuses SAME with dilation, and lets a long stride make its padding negative.
        attributes["auto_pad"] = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
        del attributes["dilations"]
    opset = int(rng.choice([7, 11, 22]))
    assert_matches_onnxruntime("Conv", *inputs, opset=opset, atol=3e-5, **attributes)


@pytest.mark.parametrize("seed", range(30))
def test_conv_transpose_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    inputs, attributes = random_layer(rng, transposed=True)
    image, kernel = (np.array(each.shape[2:]) for each in inputs[:2])
    strides, span = np.array(attributes["strides"]), (kernel - 1) * attributes["dilations"] + 1
    full = (image - 1) * strides + span
    if (choice := rng.random()) < 0.5:
        attributes["pads"] = rng.integers(0, np.tile((full + 1) // 2, 2)).tolist()
        attributes["output_padding"] = rng.integers(0, strides).tolist()
    elif choice < 0.75:
        attributes["output_shape"] = (full - rng.integers(0, span)).tolist()
    else:
        attributes["auto_pad"] = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
        attributes["strides"] = np.minimum(strides, span).tolist()
    opset = int(rng.choice([7, 11, 22]))
    assert_matches_onnxruntime("ConvTranspose", *inputs, opset=opset, atol=3e-5, **attributes)


@pytest.mark.parametrize("seed", range(10))
def test_col2im_adds_each_tap_in_its_place(seed):
    """By the definition, since ONNX Runtime misplaces the padding in three dimensions."""
    rng = np.random.default_rng(seed)
    rank = rng.integers(2, 4)
    block, strides, dilations, room = rng.integers(1, 4, (4, rank))
    pads = rng.integers(0, 2, (2, rank))
    image, counts = (block - 1) * dilations + room, (room - 1 + pads.sum(0)) // strides + 1
    taps = rng.integers(9, size=(2, 3, *block, *counts)).astype("f4")
    expected = np.zeros((2, 3, *image), "f4")
    for index in np.ndindex(taps.shape[2:]):
        place = index[:rank] * dilations + index[rank:] * strides - pads[0]
        if ((place >= 0) & (place < image)).all():
            expected[..., *place] += taps[..., *index]

    inputs = taps.reshape(2, -1, counts.prod()), image, block
    attributes = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
    model = one_node(
        "Col2Im", *inputs, **{name: each.tolist() for name, each in attributes.items()}
    )
    assert_array_equal(run(model, *inputs)[0], expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_gradients_match_pytorch(seed, transposed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(windows, "_CPU_PIECE", int(rng.choice([1, 500, 10**6])))
    inputs, attributes = random_layer(rng, transposed)
    x, weights, bias = [*(each.astype("f8") for each in inputs), None][:3]
    pads = [size // 2 for size in weights.shape[2:]]
    op = "conv_transpose" if transposed else "conv"

    def peer(*tensors):
        return getattr(functional(), f"{op}{x.ndim - 2}d")(
            *tensors,
            stride=attributes["strides"],
            dilation=attributes["dilations"],
            groups=attributes["group"],
            padding=pads,
        )

    assert_matches_pytorch(op, peer, x, weights, bias, pads=pads * 2, **attributes)


def test_negative_strides_are_read_as_they_are():
    assert_array_equal(execute("conv", line(1, 2, 4, 8)[..., ::-1], line(1, 10)), line(48, 24, 12))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"auto_pad": "SAME_UPPER", "dilations": 3}, [30, 41, 52, 3, 4]),
        ({"auto_pad": "SAME_LOWER", "dilations": 3}, [20, 30, 41, 52, 3]),
        ({"auto_pad": "SAME_UPPER", "strides": 2}, [21, 43, 5]),
        ({"auto_pad": "SAME_LOWER", "strides": 2}, [10, 32, 54]),
        ({"auto_pad": "SAME_UPPER", "strides": 5}, [21]),
    ],
)
def test_same_padding_allows_for_dilation_and_stride(attributes, expected):
    y = execute("conv", line(1, 2, 3, 4, 5), line(1, 10), **attributes)
    assert_array_equal(y, line(*expected))


def test_an_output_larger_than_the_windows_cover_grows_at_the_end():
    """The specification makes SAME's output stride times the input. ONNX Runtime's is shorter."""
    inputs, expected = (line(1, 2), line(10), np.ones(1, "f4")), line(11, 1, 1, 21, 1, 1)
    for attributes in ({"auto_pad": "SAME_UPPER"}, {"output_shape": 6}):
        assert_array_equal(execute("conv_transpose", *inputs, strides=3, **attributes), expected)


def test_a_pointwise_kernel_does_not_copy_its_input(monkeypatch):
    x, operands = np.ones((2, 3, 4, 5), "f4"), []
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, **k: operands.append(b) or matmul(a, b, **k))
    execute("conv", x, np.ones((2, 3, 1, 1), "f4"), kernel="portable")
    assert [np.shares_memory(x, each) for each in operands] == [True]


def test_empty_axes():
    ones = np.ones
    assert execute("conv", ones((0, 2, 5)), ones((3, 2, 2))).shape == (0, 3, 4)
    assert execute("conv", ones((1, 2, 0)), ones((3, 2, 2))).shape == (1, 3, 0)
    assert_array_equal(execute("conv", ones((1, 0, 3)), ones((1, 0, 2)), [7.0]), line(7, 7))
    _, dweights = execute("conv_bp", ones((0, 1, 3)), ones((1, 1, 2)), ones((0, 1, 2)))
    assert_array_equal(dweights, line(0, 0))


def test_float16_sums_are_wide():
    y = execute("conv", np.ones((1, 1, 4096), "f2"), np.ones((1, 1, 4096), "f2"))
    assert_array_equal(y, line(4096, dtype="f2"), strict=True)
    y = execute("conv_transpose", np.full((1, 1, 2000), 0.1, "f4"), np.ones((1, 1, 2000), "f4"))
    assert_allclose(y.max(), 200, rtol=1e-7)


def test_named_sizes_survive_where_they_are_kept():
    x, weights = TensorSpec(("N", 4, "H", "W"), "f4"), TensorSpec((6, 2, 3, 3), "f4")
    y = opsreg.infer("conv", x, weights, group=2, pads=(1, 0, 1, 0))
    assert y == TensorSpec(("N", 6, "H", None), "f4")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"kernel_shape": [3]}, "kernel_shape"),
        ({"pads": [1]}, "pads: expected 2 values"),
        ({"pads": [1, 1], "auto_pad": "VALID"}, "auto_pad is VALID"),
        ({"dilations": [4]}, "size 5 or more on axis 2"),
        ({"group": 0}, "group"),
    ],
)
def test_bad_attributes_are_named(attributes, message):
    inputs = line(1, 2, 3), line(1, 1)
    with pytest.raises(OpError, match=message):
        run(one_node("Conv", *inputs, **attributes), *inputs)


def test_a_long_sum_with_few_results_is_blocked():
    terms = 27_000
    x, weights = np.full((1, terms, 12), 0.1, "f4"), np.ones((3, terms, 1), "f4")
    assert_allclose(execute("conv", x, weights, kernel="portable"), terms * 0.1, rtol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_the_gradient_of_fold_matches_pytorch(seed):
    rng = np.random.default_rng(seed)
    block, strides, dilations, pads = (rng.integers(1, 4, (4, 2)) - [[0], [0], [0], [1]]).tolist()
    image, sliding = rng.integers(7, 10, 2), (dilations, pads, strides)
    columns = functional().unfold(pytest.importorskip("torch").ones(2, 3, *image), block, *sliding)
    assert_matches_pytorch(
        "fold",
        lambda x, *_: functional().fold(x, image.tolist(), block, *sliding),
        tuple(columns.shape),
        image,
        np.array(block),
        strides=strides,
        dilations=dilations,
        pads=pads * 2,
    )
