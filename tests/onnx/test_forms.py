"""Every op's samples, exported, checked by onnx and run in ONNX Runtime."""

import re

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

_FORMLESS = """atan2 betainc betainc_bp cholesky cholesky_bp couple_pairs crop_at_random cumprod_bp
    digamma digamma_bp draw_boxes draw_gamma draw_integers draw_poisson
    forest_scores igamma igamma_bp igammac igammac_bp label_encode least_squares
    least_squares_bp lgamma lgamma_bp linspace log_matrix_determinant log_matrix_determinant_bp
    logcumsumexp_bp logdet logdet_bp lu_factors lu_factors_bp matrix_determinant_bp matrix_inverse
    matrix_inverse_bp max_roi_pool_bp polygamma polygamma_bp probit qr qr_bp shuffle singular_values
    singular_values_bp solve solve_bp sqrtm sqrtm_bp suppress_overlapping svd_factors svd_factors_bp
    triangular_solve triangular_solve_bp zeta zeta_bp"""
FORMLESS = set(_FORMLESS.split())
"""Ops of which no sample has a standard form."""
PARTLY_FORMLESS = {
    "resize": "tf_half_pixel_for_nn|rounds every axis alike",
    "resize_bp": "tf_half_pixel_for_nn|share a scale|cannot be known",
    "scatter_nd_update_bp": "non-empty index tuples",
}
"""Ops of which only some samples have one, and the reason that the others give."""

OLD_OPSET_OR_OPEN_SIZE = (
    "opset 17 has no standard|before opset|in this opset|unsupported type|only the last state"
    "|not fixed|cannot be known|depends on the batch|where C > 0"
)
"""Why an op that has a form may lack one in opset 17 with an open batch."""

FOR_TRAINING = """matmul gather reshape transpose concat split strided_slice pad tile broadcast_to
    conv conv_transpose max_pool average_pool global_average_pool reduce_sum reduce_mean reduce_max
    softmax log_softmax layer_norm rms_norm group_norm instance_norm batch_norm_training nll_loss
    softmax_cross_entropy attention rotary_embedding select cast"""
TRAINING = {f"{name}{end}" for name in FOR_TRAINING.split() for end in ("", "_bp")}


def run_in_opsreg(model, feeds):
    return list(backend.prepare(model).run(feeds))


def check(op, cases, **options):
    """Gives the errors of the calls that have no form.

    What is beyond ONNX Runtime must at least mean the same when it is loaded again.
    """
    name, beyond, refusals = op.gradient_of or op.name, 0, []
    for case in cases:
        try:
            assert_exports(case, **options)
        except NoFormError as error:
            refusals.append(str(error))
        except Exception:
            if name not in LACKING and name not in LIMITED:
                raise
            assert_exports(case, **options, run=run_in_opsreg)
            beyond += 1
    assert name in LACKING or options or not beyond or beyond < len(cases)
    return refusals


def test_the_lists_name_ops():
    assert {*LACKING, *LIMITED, *FORMLESS, *PARTLY_FORMLESS} <= OPS.keys()


@pytest.mark.parametrize("name", sorted(TRAINING))
def test_a_sample_of_what_training_needs(name):
    assert not check(OPS[name], sample_calls(OPS[name])[:1])


@pytest.mark.parametrize("name", ["quantized_conv", "sigmoid_cross_entropy_bp"])
def test_samples_at_the_limits_of_onnxruntime(name):
    """Its products of bytes can saturate, and it has no Softplus for a mean in float64."""
    assert not check(OPS[name], sample_calls(OPS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_every_sample(name):
    cases = sample_calls(OPS[name])
    refusals = check(OPS[name], cases)
    assert cases
    if name in PARTLY_FORMLESS:
        assert 0 < len(refusals) < len(cases)
        assert all(re.search(PARTLY_FORMLESS[name], each) for each in refusals), refusals
    elif name in FORMLESS:
        assert len(refusals) == len(cases)
    else:
        assert not refusals
    for refusal in check(OPS[name], cases[:2], open_batch=True, opset=17):
        assert refusals or re.search(OLD_OPSET_OR_OPEN_SIZE, refusal), refusal
