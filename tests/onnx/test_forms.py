"""Every op's samples, exported, checked by onnx and run in ONNX Runtime."""

import pytest

from opsreg.core.registry import BUILTINS, all_ops
from opsreg.onnx import backend
from tests.onnx.samples import NoFormError, assert_exports, sample_calls

OPS = {op.name: op for op in all_ops(BUILTINS) if not op.name.startswith("_")}

LACKING = {
    *("dequantize_packed", "grouped_matmul", "logcumsumexp"),  # of opset 29
    "decode_image",
    "quantized_matmul",  # with the samples' dtypes and their scales for each row
    "string_normalize",  # unless a locale is installed
}
"""Ops of which ONNX Runtime can run no sample."""
LIMITED = {
    "affine_grid": "it misplaces an axis of size 1",
    "blackman_window": "a symmetric window of size 1 is NaN",
    "cast": "NumPy cannot take its bfloat16",
    "conv_integer": "it has one zero point for all weights",
    "deform_conv": "it has only two spatial axes",
    "grid_sample": "it has only two or three spatial axes",
    "hamming_window": "a symmetric window of size 1 is NaN",
    "hann_window": "a symmetric window of size 1 is NaN",
    "linear_attention": "it lacks what opset 29 added",
    "local_response_norm": "it has only odd sizes",
    "matmul_integer": "it has no zero point for each row",
    "pad": "it reflects only once",
    "reduce_mean": "the mean of nothing is 0",
    "resize": "it interpolates only along some axes",
    "stft": "it fails on a signal shorter than a frame",
    "tree_ensemble": "its probit is an approximation",
}
"""Ops with a sample that is valid ONNX, but which ONNX Runtime refuses or gets wrong."""

FOR_TRAINING = """matmul gather reshape transpose concat split strided_slice pad tile broadcast_to
    conv conv_transpose max_pool average_pool global_average_pool reduce_sum reduce_mean reduce_max
    softmax log_softmax layer_norm rms_norm group_norm instance_norm batch_norm_training nll_loss
    softmax_cross_entropy attention rotary_embedding select cast"""
WHOLLY = {f"{name}{end}" for name in FOR_TRAINING.split() for end in ("", "_bp")}
"""Every call of these has a form, as has every call of a formula."""


def run_in_opsreg(model, feeds):
    return list(backend.prepare(model).run(feeds))


def check(op, cases, **options):
    """What is beyond ONNX Runtime must at least mean the same when it is loaded again."""
    name, beyond = op.gradient_of or op.name, 0
    for case in cases:
        try:
            assert_exports(case, **options)
        except NoFormError:
            if not options and (op.name in WHOLLY or op.formula is not None):
                raise
        except Exception:
            if name not in LACKING and name not in LIMITED:
                raise
            assert_exports(case, **options, run=run_in_opsreg)
            beyond += 1
    assert name in LACKING or options or not beyond or beyond < len(cases)


@pytest.mark.parametrize("name", sorted(WHOLLY))
def test_a_sample_of_what_training_needs(name):
    check(OPS[name], sample_calls(OPS[name])[:1])


@pytest.mark.parametrize("name", ["quantized_conv", "sigmoid_cross_entropy_bp"])
def test_samples_at_the_limits_of_onnxruntime(name):
    """Its products of bytes can saturate, and it has no Softplus for a mean in float64."""
    check(OPS[name], sample_calls(OPS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_every_sample(name):
    cases = sample_calls(OPS[name])
    check(OPS[name], cases)
    check(OPS[name], cases[:2], open_batch=True, opset=17)
