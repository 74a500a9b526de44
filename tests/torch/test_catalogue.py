"""Every op that PyTorch's dtypes allow passes `opcheck`, and gives what `execute` gives."""

import numpy as np
import pytest

import opsreg
from opsreg.core.opdef import as_tuple
from opsreg.core.registry import BUILTINS, all_ops
from opsreg.dispatch.binding import arrange_inputs
from tests.helpers import assert_same

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SAMPLES = {
    op.name: each for op in all_ops(BUILTINS) for each in op.samples[::-1] if not each.violates
}


def form_of(op):
    parts = (*op.inputs, *op.outputs)
    kinds = {(type(p), p.optional, p.variadic, getattr(p, "host", False)) for p in parts}
    return frozenset(kinds), len(op.outputs), op.differentiable, bool(op.gradient)


ONE_OF_EACH_FORM = {form_of(opsreg.get_op(name)): name for name in SAMPLES}.values()


def arrays_of(op, sample):
    rng, arranged = np.random.default_rng(0), arrange_inputs(op, sample.inputs)
    slots = op.input_slots(len(arranged))
    dtypes = ["float32" if "float32" in part.dtypes else part.dtypes.names[0] for part in slots]
    return [
        np.asarray(rng.uniform(0.1, 0.9, x)).astype(dtype) if isinstance(x, tuple) else x
        for x, dtype in zip(arranged, dtypes, strict=True)
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample(name):
    op, sample, operator = opsreg.get_op(name), SAMPLES[name], opsreg.torch.function(name)
    arrays = arrays_of(op, sample)
    expected = as_tuple(opsreg.execute(op, *arrays, **sample.attributes))
    if any(x.dtype.kind not in "biufc" for x in (*arrays, *expected) if x is not None):
        pytest.skip("PyTorch lacks a dtype")
    tensors = [
        x
        if x is None
        else torch.tensor(x.copy(), requires_grad=bool(op.gradient) and x.dtype.kind == "f")
        for x in arrays
    ]
    results = as_tuple(operator(*tensors, **sample.attributes))
    for result, array in () if op.random else zip(results, expected, strict=True):
        assert_same(result.detach().numpy(), array)
    given, named = operator.schema.arguments(tensors, sample.attributes)
    # Tracing the backward pass is slow, so it is done for one op of each form.
    checks = {} if name in ONE_OF_EACH_FORM else {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(operator, tuple(operator.schema.grouped(given)), named, **checks)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", [name for name in SAMPLES if opsreg.get_op(name).gradient])
def test_the_transforms_agree_with_the_backward_pass(name):
    op, sample, operator = opsreg.get_op(name), SAMPLES[name], opsreg.torch.function(name)
    arrays = arrays_of(op, sample)
    if any(x.dtype.kind not in "biuf" for x in arrays if x is not None):
        pytest.skip("PyTorch lacks a dtype")
    tensors = [x if x is None else torch.tensor(x.copy()) for x in arrays]
    parts = zip(op.input_slots(len(tensors)), tensors, strict=True)
    moving = [
        at for at, (p, x) in enumerate(parts) if x is not None and x.is_floating_point() > p.host
    ]
    if not moving:
        pytest.skip("the sample has no floats")

    def loss(x):
        torch.manual_seed(0)
        inputs = [x if at == moving[0] else each for at, each in enumerate(tensors)]
        y = as_tuple(operator(*inputs, **sample.attributes))[op.differentiable[0]].flatten()
        return (y * torch.linspace(-1, 2, len(y))).sum()

    x, close = tensors[moving[0]], {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True}
    (expected,) = torch.autograd.grad(loss(leaf := x.clone().requires_grad_()), leaf)
    batched = torch.vmap(torch.func.grad(loss), randomness="same")(torch.stack([0.9 * x, x]))
    torch.testing.assert_close(batched[1], expected, **close)
    try:
        _, tangent = torch.func.jvp(loss, (x,), (x.cos(),))
    except opsreg.OpError as error:
        assert "has no gradient" in str(error)
    else:
        torch.testing.assert_close(tangent, (expected * x.cos()).sum(), check_dtype=False, **close)
