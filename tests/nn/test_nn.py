"""The layers, against values worked out by hand and against central differences."""

import copy
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, nn

VERSION_1 = Path(__file__).parents[1] / "data" / "layers_v1.npz"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def central_differences(loss, array, step=1e-6):
    slopes = np.empty(array.shape)
    for index in np.ndindex(array.shape):
        kept = array[index]
        array[index] = kept + step
        above = loss()
        array[index] = kept - step
        slopes[index] = (above - loss()) / (2 * step)
        array[index] = kept
    return slopes


def assert_gradients_are_right(layer, x):
    g = normal(*x.shape, seed=1)
    given = x.copy()
    layer.forward(given)
    dx = layer.backward(given, g.copy())

    def loss():
        return np.sum(layer.forward(x.copy()) * g)

    assert_allclose(dx, central_differences(loss, x), atol=1e-7)
    assert layer.gradients.keys() == layer.parameters.keys()
    for name, parameter in layer.parameters.items():
        assert_allclose(layer.gradients[name], central_differences(loss, parameter), atol=1e-7)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), (1,) * 20])
def test_prelu_starts_with_one_slope_of_a_quarter_for_any_rank(shape):
    layer = nn.PReLU()
    x = np.full(shape, -8.0)
    assert_array_equal(layer.forward(x), np.full(shape, -2.0), strict=True)
    assert_array_equal(layer.backward(x, np.ones(shape)), np.full(shape, 0.25), strict=True)
    assert_array_equal(layer.gradients["alpha"], np.array(-8.0), strict=True)


@pytest.mark.parametrize(
    ("options", "alpha_shape"),
    [
        ({}, ()),
        ({"channels": 3, "alpha": [0.5, -2, 0]}, (3,)),
        ({"shared_axes": (2,)}, (3, 1)),
        ({"shared_axes": (0,)}, (3, 1)),
        ({"shared_axes": ()}, (3, 4)),
        ({"alpha": [0.5, -2, 0, 3]}, (4,)),
    ],
)
def test_prelu_gradients(options, alpha_shape):
    layer = nn.PReLU(**options)
    assert_gradients_are_right(layer, normal(2, 3, 4))
    assert layer.parameters["alpha"].shape == alpha_shape


def test_prelu_channels_are_axis_1_however_many_elements_share_a_slope():
    layer = nn.PReLU(2, alpha=[0.5, -2])
    x = np.full((2, 2, 10, 10), -1.0)
    assert_array_equal(layer.forward(x)[1, :, 3, 4], [-0.5, 2])
    layer.backward(x, np.ones_like(x))
    assert_array_equal(layer.gradients["alpha"], [-200, -200])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_prelu_keeps_the_input_dtype_and_sums_widely(dtype):
    layer = nn.PReLU()
    x = np.full(100, -1000, dtype)
    assert layer.forward(x).dtype == layer.backward(x, np.ones_like(x)).dtype == dtype
    assert layer.gradients["alpha"] == -100_000


def test_prelu_shared_axes_serve_any_spatial_size():
    layer = nn.PReLU(shared_axes=(2, 3), alpha=np.array([0.5, 2]).reshape(2, 1, 1))
    for shape in [(1, 2, 2, 3), (1, 2, 4, 1)]:
        assert_array_equal(layer.forward(-np.ones(shape))[0, :, 1, 0], [-0.5, -2])
    misfit = nn.PReLU(shared_axes=(2, 3), alpha=np.ones((2, 1, 3)))
    with pytest.raises(OpError, match=r"\(1, 2, 4, 1\).*\(2, 1, 3\)"):
        misfit.forward(np.ones((1, 2, 4, 1)))


def test_prelu_does_not_lay_its_slopes_over_another_shape_of_the_same_size():
    layer = nn.PReLU(shared_axes=())
    layer.forward(np.ones((2, 3, 4)))
    with pytest.raises(OpError, match=r"\(4, 3\).*\(3, 4\)"):
        layer.forward(np.ones((2, 4, 3)))


@pytest.mark.parametrize("value", [0.5, np.float32(0.5), [0.5], np.array(0.5)])
def test_a_parameter_can_be_replaced_in_any_form(value):
    layer = nn.PReLU()
    nn.Sequential(nn.ELU(), nn.Sequential(layer)).parameters["1.0.alpha"] = value
    assert_array_equal(layer.forward([-2, 2]), [-1, 2])


def test_sequential_parameters_can_be_kept_and_restored():
    model = nn.Sequential(nn.PReLU())
    kept = copy.deepcopy(model.parameters)
    model.parameters["0.alpha"] -= 1
    assert model.forward(-4.0) == 3
    model.parameters.update(kept)
    assert model.forward(-4.0) == -1
    with pytest.raises(OpError, match=r"Did you mean '0\.alpha'"):
        model.parameters["alpha"] = 1.0


@pytest.mark.parametrize("size", [1, 2000])
@pytest.mark.parametrize(
    ("kind", "y", "dx"),
    [
        (nn.LeakyReLU, [-2, 0, 0, 2], [1.5, 5, 5, 7]),
        (nn.ELU, [0.5 * np.expm1(-4), 0, 0, 2], [1.5 * np.exp(-4), 2.5, 2.5, 7]),
    ],
)
def test_in_place_reuses_both_buffers_and_scales_the_negative_side(kind, y, dx, size):
    layer = kind(0.5, inplace=True)
    x, g = np.tile([-4, -0.0, 0, 2], size), np.tile([3.0, 5, 5, 7], size)
    assert layer.forward(x) is x
    assert layer.backward(x, g) is g
    assert_allclose(x, np.tile(y, size), rtol=1e-14)
    assert_allclose(g, np.tile(dx, size), rtol=1e-13)


@pytest.mark.parametrize("size", [1, 2000])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_in_place_leaky_relu_knows_a_negative_that_underflowed(dtype, size):
    layer = nn.LeakyReLU(0.125, inplace=True)
    x = np.tile(np.array([-np.finfo(dtype).smallest_subnormal, -np.inf], dtype), size)
    assert layer.forward(x)[0] == 0
    assert_array_equal(layer.backward(x, np.ones_like(x)), 0.125)


@pytest.mark.parametrize(
    ("kind", "alpha", "y", "dx"),
    [
        (nn.LeakyReLU, -0.5, [2, 2], [-0.5, 1]),
        (nn.LeakyReLU, 0, [0, 2], [0, 1]),
        (nn.ELU, -0.5, [-0.5 * np.expm1(-4), 2], [-0.5 * np.exp(-4), 1]),
        (nn.ELU, 0, [0, 2], [0, 1]),
    ],
)
def test_an_alpha_that_hides_the_sign_turns_in_place_off_visibly(kind, alpha, y, dx):
    with pytest.warns(UserWarning, match="inplace is turned off") as caught:
        layer = kind(alpha, inplace=True)
    assert caught[0].filename == __file__
    assert not layer.inplace
    x = np.array([-4.0, 2])
    assert_allclose(layer.forward(x), y)
    assert_allclose(layer.backward(x, np.ones(2)), dx)
    assert_array_equal(x, [-4, 2])


def test_elu_gradient_in_the_tails():
    x = np.array([-50.0, 800])
    assert_array_equal(nn.ELU().forward(x), [-1, 800])
    assert_allclose(nn.ELU().backward(x, np.ones(2)), [1.9287498479639178e-22, 1], rtol=1e-14)
    layer = nn.ELU(0.3, inplace=True)
    x = layer.forward(x.astype("float16"))  # -0.3 rounds away from 0
    assert_array_equal(layer.backward(x, np.ones_like(x)), [0, 1])


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda layer: layer, lambda a: nn.Sequential(a, nn.PReLU(alpha=1))]
)
def test_backward_follows_its_argument_not_the_last_forward(wrap, inplace):
    layer = wrap(nn.ELU(inplace=inplace))
    first = np.array([-1.0, 2])
    layer.forward(first)
    layer.forward(np.array([3.0, -4]))
    assert_allclose(layer.backward(first, np.ones(2)), [np.exp(-1), 1])


@pytest.mark.parametrize("g", [np.broadcast_to(2.0, 2), [2, 2], np.full(2, 2, "float32")])
def test_in_place_backward_allocates_when_g_cannot_hold_the_result(g):
    assert_array_equal(nn.LeakyReLU(0.5, True).backward(np.array([-1.0, 1]), g), [1, 2])
    assert_array_equal(g, [2, 2])


@pytest.mark.parametrize("layer", [nn.PReLU(), nn.ELU(), nn.ELU(1, True), nn.LeakyReLU(1, True)])
def test_a_misshapen_g_is_refused_with_both_shapes(layer):
    g = np.ones((2, 3))
    with pytest.raises(OpError, match=r"g: .*\(3,\).*\(2, 3\)"):
        layer.backward(-np.ones(3), g)
    assert_array_equal(g, 1)


MAKERS = [
    lambda: nn.ELU(1.5, inplace=True),
    lambda: nn.LeakyReLU(0.3, inplace=True),
    lambda: nn.PReLU(alpha=-0.7),
    lambda: nn.Sequential(nn.ELU(0.5, inplace=True)),
]


@pytest.mark.parametrize("makers", list(itertools.product(MAKERS, repeat=3)))
def test_sequential_gradients_for_every_order_of_in_place_layers(makers):
    assert_gradients_are_right(nn.Sequential(*(make() for make in makers)), normal(6) - 0.3)


def test_sequential_applies_its_layers_in_order():
    model = nn.Sequential(nn.LeakyReLU(0.5, True), nn.ELU(2, True), nn.PReLU(alpha=-1))
    assert_allclose(model.forward(np.array([-2.0, 3])), [-2 * np.expm1(-1), 3])


def test_a_layer_used_twice_sums_its_gradients(tmp_path):
    shared = nn.PReLU(alpha=0.5)
    nn.Sequential(shared, nn.ELU(), nn.Sequential(shared)).save(tmp_path / "model.npz")
    model = nn.load(tmp_path / "model.npz")
    assert list(model.parameters) == ["0.alpha"]
    assert_gradients_are_right(model, normal(6) - 0.3)


def test_a_refused_input_is_not_overwritten():
    x = -np.ones((2, 4))
    with pytest.raises(OpError, match="alpha"):
        nn.Sequential(nn.ELU(inplace=True), nn.PReLU(3)).forward(x)
    x.flags.writeable = False
    with pytest.raises(OpError, match="read-only"):
        nn.ELU(inplace=True).forward(x)
    assert_array_equal(x, -1)


def test_output_shape_checks_without_running_or_sizing():
    model = nn.Sequential(nn.PReLU(3), nn.PReLU(shared_axes=(2,)), nn.ELU())
    assert model.output_shape(["N", 3, None]) == ("N", 3, None)
    assert model.parameters["1.alpha"].shape == ()
    with pytest.raises(OpError, match="alpha"):
        model.output_shape(("N", 4, 5))


def test_clear_state_drops_gradients_and_keeps_parameters():
    model = nn.Sequential(nn.PReLU())
    for _ in range(2):
        model.backward([-3.0], [1.0])
    assert model.gradients == {"0.alpha": -3}
    model.clear_state()
    assert (model.gradients, model.parameters) == ({}, {"0.alpha": 0.25})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.ELU(None), "ELU: alpha"),
        (lambda: nn.LeakyReLU(inplace="no"), "LeakyReLU: inplace"),
        (lambda: nn.PReLU(0), "channels"),
        (lambda: nn.PReLU(0.25), "channels"),
        (lambda: nn.PReLU(2, shared_axes=(2,)), "both"),
        (lambda: nn.PReLU(2, alpha=[1, 2, 3]), r"\(2,\).*\(3,\)"),
        (lambda: nn.PReLU(alpha="steep"), "alpha"),
        (lambda: nn.PReLU(shared_axes=(5,)).forward(np.ones((2, 2))), "shared_axes"),
        (lambda: nn.Sequential(nn.ELU), "layer"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(OpError, match=message):
        make()


def test_save_and_load_keep_settings_and_parameters(tmp_path):
    model = nn.Sequential(
        nn.PReLU(2, alpha=np.float32([0.1, 0.2])),
        nn.Sequential(nn.PReLU(shared_axes=(1,)), nn.ELU(0.1, True)),
        nn.LeakyReLU(-3),
    )
    model.save(tmp_path / "no suffix")
    loaded = nn.load(str(tmp_path / "no suffix"))
    assert repr(loaded) == repr(model)
    assert_array_equal(loaded.parameters["0.alpha"], np.float32([0.1, 0.2]), strict=True)
    assert_array_equal(loaded.forward(normal(3, 2, 4)), model.forward(normal(3, 2, 4)))


def test_a_version_1_file_loads():
    model = nn.load(VERSION_1)
    assert repr(model) == (
        "Sequential(PReLU(channels=2), LeakyReLU(alpha=0.5, inplace=True), "
        "Sequential(PReLU(shared_axes=(1,)), ELU(alpha=2.0, inplace=False)), PReLU())"
    )
    assert_allclose(model.forward([[-8.0, -8.0]]), [[0.5 * np.expm1(-6), 16]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format version 1, got 2"),
        ({"layers": "[]"}, "damaged"),
        ({"layers": json.dumps([{"kind": "GRU", "settings": {}, "parameters": []}])}, "'GRU'"),
        ({"0.alpha": np.ones(3)}, r"shape \(3,\)"),
        ({"0.alpha": np.array([{}, {}])}, "pickle"),
    ],
)
def test_load_refuses_other_contents(tmp_path, changes, message):
    with np.load(VERSION_1) as arrays:
        np.savez(tmp_path / "changed.npz", **{**arrays, **changes})
    with pytest.raises(OpError, match=message):
        nn.load(tmp_path / "changed.npz")


def test_a_damaged_file_is_refused_or_loads_unchanged(tmp_path):
    data, path = VERSION_1.read_bytes(), tmp_path / "damaged.npz"
    with pytest.raises(OpError, match="No such file"):
        nn.load(path)
    for size in range(0, len(data), 211):
        path.write_bytes(data[:size])
        with pytest.raises(OpError, match="damaged"):
            nn.load(path)
    original = nn.load(VERSION_1)
    for at in range(0, len(data), 23):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            loaded = nn.load(path)
        except OpError:
            continue
        assert repr((loaded, loaded.parameters)) == repr((original, original.parameters))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    class Custom(nn.ELU):
        pass

    path = tmp_path / "model.npz"
    nn.ELU(3).save(path)
    broken = nn.PReLU()
    broken.parameters["alpha"] = None
    for layer, message in [(nn.Sequential(Custom()), "Custom"), (broken, "alpha")]:
        with pytest.raises(OpError, match=message):
            layer.save(path)
    assert nn.load(path).alpha == 3
    assert list(tmp_path.iterdir()) == [path]
