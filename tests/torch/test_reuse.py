"""The backward pass takes over the forward pass's products, and skips unwanted gradients."""

import pytest

import opsreg
from opsreg import ops
from tests.torch.test_function import assert_same_with_gradients, function, leaf, torch

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def expected(x, first, second, scale=0.5):
    return ((x @ first).tanh() @ second * scale).sin().mean(0)


@pytest.fixture
def layers(registry):
    @opsreg.define(registry=registry)
    def hidden(x, weight):
        return ops.tanh(x @ weight)

    @opsreg.define(registry=registry)
    def layers(x, first, second, *, scale=0.5):
        return ops.sin(hidden(x, first) @ second * scale).mean(0)

    return function(layers)


@pytest.mark.parametrize("frozen", [(), (0,), (0, 1), (1, 2)])
def test_each_product_is_computed_once(layers, frozen, registry):
    calls = []

    def counted(a, b, *, transpose_x, transpose_y, **_):
        calls.append(None)
        return (a.T if transpose_x else a) @ (b.T if transpose_y else b)

    opsreg.register_kernel("matmul", counted, name="counted", registry=registry)
    inputs = [leaf(90, 70), leaf(70, 80), leaf(80, 60)]
    inputs = [x.detach() if at in frozen else x for at, x in enumerate(inputs)]
    assert_same_with_gradients(layers, expected, *inputs)
    for_hidden = frozen != (0, 1)
    assert len(calls) == 2 + for_hidden + 3 - len(frozen)


def test_sizes_and_attributes_may_change(layers):
    for rows, scale in [(5, 0.5), (4, 0.5), (4, 2.0), (5, 0.5)]:
        assert_same_with_gradients(
            lambda *xs, scale=scale: layers(*xs, scale=scale),
            lambda *xs, scale=scale: expected(*xs, scale),
            *(leaf(rows, 3), leaf(3, 4), leaf(4, 2)),
        )


def test_saved_values_serve_every_kind_of_backward_pass(layers):
    inputs = leaf(5, 3), leaf(3, 4), leaf(4, 2)

    def results(f):
        y = checkpoint(f, *inputs, use_reentrant=False).sum()
        twice = [torch.autograd.grad(y, inputs, retain_graph=True) for _ in range(2)]
        batched = torch.autograd.grad(f(*inputs), inputs, torch.eye(2), is_grads_batched=True)
        (dx,) = torch.autograd.grad(f(*inputs).sum(), inputs[0], create_graph=True)
        return twice, batched, torch.autograd.grad(dx.square().sum(), inputs)

    torch.testing.assert_close(results(layers), results(expected))


def test_a_kernel_that_is_added_later_is_used(layers, registry):
    inputs = leaf(90, 70), leaf(70, 80), leaf(80, 60)
    assert layers(*inputs).all()
    opsreg.register_kernel("hidden", lambda x, weight: 0 * x @ weight, name="0", registry=registry)
    assert not layers(*inputs).any()


def test_an_output_that_is_also_saved_may_be_written_to(registry):
    def both(x, weight):
        product = x @ weight
        return product, product * product

    def changed(f, *inputs):
        product, square = f(*inputs)
        product.detach().zero_()
        return square

    ours = function(opsreg.define(both, registry=registry))
    inputs = leaf(120, 8), leaf(8, 120)
    assert_same_with_gradients(lambda *xs: changed(ours, *xs), lambda *xs: both(*xs)[1], *inputs)


def test_new_sizes_share_one_pair_of_halves(layers, monkeypatch):
    weights = leaf(40, 30), leaf(30, 20)
    assert_same_with_gradients(layers, expected, leaf(50, 40), *weights)
    monkeypatch.setattr("opsreg.torch.reuse.Halves", pytest.fail)
    for rows in (51, 60, 40, 1, 33, 77, 30):
        assert_same_with_gradients(layers, expected, leaf(rows, 40), *weights)


def test_a_layer_may_start_to_draw(registry):
    def noisy(x, weight, *, spread=0.0):
        y = ops.tanh(x @ weight)
        return y * ops.random_uniform(y.shape) if spread else y

    ours, x, weight = function(opsreg.define(noisy, registry=registry)), leaf(6, 3), leaf(3, 4)
    plain = ours(x, weight)
    torch.manual_seed(0)
    y = ours(x, weight, spread=1.0)
    torch.manual_seed(0)
    assert torch.equal(ours(x, weight, spread=1.0), y) and not torch.equal(y, plain)
    noise = (y / plain).detach()
    gradients = (torch.autograd.grad(each.sum(), x) for each in (y, (x @ weight).tanh() * noise))
    torch.testing.assert_close(*gradients)


def test_a_later_call_may_have_an_output_whose_size_the_data_decides(registry):
    def picked(x, weight, *, positive=False):
        try:
            y = ops.tanh(x @ weight)
        except opsreg.OpError:  # a function that catches errors is not traced on open sizes
            y = x
        return ops.gather(y, ops.nonzero(x[:, 0] > 0)[0]) if positive else y

    ours, inputs = function(opsreg.define(picked, registry=registry)), (leaf(9, 3), leaf(3, 4))
    ours(*inputs)
    assert_same_with_gradients(
        lambda *xs: ours(*xs, positive=True), lambda x, w: (x @ w).tanh()[x[:, 0] > 0], *inputs
    )
