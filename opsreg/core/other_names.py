"""What NumPy, PyTorch and ONNX call the ops. These are hints, not synonyms: the arguments differ.

Names match without regard to case or underscores, so `LogSoftmax` needs no entry. An entry with
capitals matches only as it is written: ONNX's `Sum` is not NumPy's `sum`.
"""

from collections.abc import Collection
from typing import NamedTuple

OTHER_NAMES = {
    "abs": "absolute fabs",
    "acos": "arccos",
    "acosh": "arccosh",
    "adadelta_step": "adadelta",
    "adamax_step": "adamax",
    "add": "Sum",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "attention": "scaled_dot_product_attention sdpa multi_head_attention flash_attention",
    "average_pool": "avg_pool avg_pool1d avg_pool2d avg_pool3d",
    "batch_norm": "BatchNormalization batch_norm1d batch_norm2d batch_norm3d",
    "batch_norm_training": "batch_norm1d batch_norm2d batch_norm3d",
    "binarize": "binarizer",
    "binary_cross_entropy": "bce_loss",
    "blackman_window": "blackman",
    "boolean_and": "and logical_and",
    "boolean_not": "not logical_not",
    "boolean_or": "or logical_or",
    "boolean_xor": "xor logical_xor",
    "broadcast_to": "expand expand_as",
    "cast": "astype to type_as cast_like",
    "causal_conv": "causal_conv_with_state causal_conv1d",
    "clip": "clamp",
    "clipped_linear": "HardSigmoid",
    "concat": "cat concatenate dstack hstack vstack append",
    "conv": "conv1d conv2d conv3d convolution",
    "conv_transpose": "conv_transpose1d conv_transpose2d conv_transpose3d deconv",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "decode_image": "image_decoder",
    "deform_conv": "deform_conv2d",
    "depth_to_space": "pixel_shuffle",
    "dequantize_linear": "dequantize",
    "dft": "fft ifft rfft irfft",
    "divide": "true_divide",
    "draw_integers": "randint",
    "einsum": "tensordot outer inner vdot vecdot",
    "equals": "equal eq",
    "expand_dims": "unsqueeze",
    "extract_patches": "unfold im2col",
    "eye_like": "eye",
    "fill": "full zeros ones constant_of_shape",
    "flatten_2d": "Flatten",
    "flip": "fliplr flipud",
    "floormod": "mod remainder",
    "fmod": "Mod",
    "fold": "col2im",
    "gather": "take index_select embedding",
    "gather_elements": "take_along_axis take_along_dim",
    "global_average_pool": "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    "global_max_pool": "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
    "greater": "gt",
    "greater_equal": "ge greater_or_equal",
    "grid_sample": "grid_sampler",
    "group_norm": "group_normalization",
    "hamming_window": "hamming",
    "hann_window": "hanning",
    "hinge": "hinge_loss",
    "huber": "huber_loss smooth_l1_loss",
    "identity": "copy clone",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "instance_norm": "instance_normalization instance_norm1d instance_norm2d instance_norm3d",
    "isinf": "isposinf isneginf",
    "label_encode": "label_encoder category_mapper",
    "layer_norm": "layer_normalization",
    "least_squares": "lstsq",
    "less": "lt",
    "less_equal": "le less_or_equal",
    "lgamma": "gammaln",
    "local_response_norm": "lrn",
    "log_matrix_determinant": "slogdet",
    "lp_normalize": "normalize lp_normalization",
    "lp_pool": "lp_pool1d lp_pool2d lp_pool3d",
    "lu_factors": "lu lu_factor",
    "matmul": "mm bmm mv matvec vecmat",
    "matrix_determinant": "det",
    "matrix_diag": "diag_embed",
    "matrix_diag_part": "diagonal",
    "matrix_inverse": "inv inverse",
    "max_pool": "max_pool1d max_pool2d max_pool3d",
    "max_roi_pool": "roi_pool",
    "max_unpool": "max_unpool1d max_unpool2d max_unpool3d",
    "maximum": "Max max clamp_min",
    "mean_variance_norm": "mean_variance_normalization",
    "minimum": "Min min clamp_max",
    "momentum": "sgd",
    "nadam_step": "nadam",
    "neg": "negative",
    "nll_loss": "negative_log_likelihood_loss",
    "non_max_suppression": "nms",
    "nonzero": "argwhere flatnonzero",
    "not_equals": "not_equal ne",
    "pow": "power float_power",
    "prelu_broadcast": "PRelu",
    "quantile": "percentile median",
    "quantize_linear": "quantize quantize_per_tensor quantize_per_channel",
    "quantized_conv": "qlinear_conv",
    "quantized_matmul": "qlinear_matmul",
    "random_normal": "randn normal randn_like standard_normal random_normal_like",
    "random_uniform": "rand uniform rand_like random_uniform_like",
    "range": "arange",
    "reduce_logsumexp": "logsumexp",
    "reduce_max": "max amax",
    "reduce_mean": "mean average",
    "reduce_min": "min amin",
    "reduce_norm1": "reduce_l1",
    "reduce_norm2": "norm vector_norm reduce_l2",
    "reduce_prod": "prod",
    "reduce_sqnorm": "reduce_sum_square",
    "reduce_sum": "sum",
    "repeat_elements": "repeat repeat_interleave",
    "reshape": "view flatten ravel unflatten",
    "resize": "interpolate upsample",
    "rint": "round around",
    "rms_norm": "rms_normalization",
    "rmsprop_step": "rmsprop",
    "roll_axes": "roll",
    "rotary_embedding": "rope",
    "rshift_bits": "right_shift bitwise_right_shift BitShift",
    "scaled_elu": "Selu",
    "scaled_swish": "Swish",
    "scatter_elements": "scatter scatter_add scatter_reduce put_along_axis",
    "scatter_nd_update": "scatter_nd index_put",
    "select": "masked_fill",
    "shape_of": "shape",
    "shift_bits": "left_shift bitwise_left_shift BitShift",
    "shrink": "hardshrink softshrink",
    "sigmoid": "expit logistic",
    "sigmoid_cross_entropy": "binary_cross_entropy_with_logits bce_with_logits_loss",
    "sign": "sgn",
    "singular_values": "svdvals",
    "size": "numel",
    "softmax_cross_entropy": "cross_entropy cross_entropy_loss softmax_cross_entropy_loss",
    "space_to_depth": "pixel_unshuffle",
    "split": "chunk array_split tensor_split hsplit vsplit dsplit",
    "standard_deviation": "std",
    "strided_slice": "slice narrow",
    "string_normalize": "string_normalizer",
    "svd_factors": "svd",
    "swish": "silu",
    "tfidf_vectorize": "tfidf_vectorizer",
    "tile": "repeat",
    "toggle_bits": "invert bitwise_invert",
    "transpose": "swapaxes moveaxis movedim rollaxis permute_dims",
    "tree_ensemble": "tree_ensemble_classifier tree_ensemble_regressor",
    "triangular_solve": "solve_triangular",
    "trilu": "tril triu",
    "unique_all": "unique unique_counts unique_inverse unique_values",
    "unstack": "unbind",
    "variance": "var",
}

RECIPES = {
    "addmm": ("matmul", "matmul(x, weights) + bias"),
    "all": ("reduce_min", "reduce_min(x) of booleans"),
    "any": ("reduce_max", "reduce_max(x) of booleans"),
    "argsort": ("top_k", "the indices of top_k(x, length, largest=False)"),
    "cbrt": ("pow", "sign(x) * pow(abs(x), 1 / 3)"),
    "erfc": ("erf", "1 - erf(x)"),
    "exp2": ("pow", "pow(2, x)"),
    "floor_divide": ("floor", "floor(x / y)"),
    "glu": ("sigmoid", "one half of x times the sigmoid of the other"),
    "isfinite": ("isinf", "boolean_not(isinf(x) | isnan(x))"),
    "linear": ("matmul", "matmul(x, weights, transpose_y=True) + bias"),
    "log10": ("log", "log(x) / log(10)"),
    "log2": ("log", "log(x) / log(2)"),
    "logit": ("log", "log(x / (1 - x))"),
    "logsigmoid": ("softplus", "-softplus(-x)"),
    "rsub": ("subtract", "subtract(y, x)"),
    "rsqrt": ("sqrt", "reciprocal(sqrt(x))"),
    "sinc": ("sin", "sin(pi * x) / (pi * x), and 1 at 0"),
    "softmin": ("softmax", "softmax(-x)"),
    "sort": ("top_k", "top_k(x, length, largest=False)"),
    "square": ("multiply", "multiply(x, x)"),
}
"""Functions that are no one op here: the op that they are made from, and how."""

LOOKALIKES = "adamw addr cond conj cov isin isnat istft long radam rrelu uint"
"""Other libraries' functions that no op computes, and that would pass for slips of the pen."""


class Lead(NamedTuple):
    """The ops that a name leads to."""

    ops: tuple[str, ...] = ()
    recipe: str = ""

    def __str__(self) -> str:
        if self.recipe:
            return f" Use {self.ops[0]!r}: it is {self.recipe}."
        return f" Did you mean {' or '.join(map(repr, self.ops))}?" if self.ops else ""


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


def lead(name: str, known: Collection[str]) -> Lead:
    """For another library's name, with or without its module, or another spelling of ours."""
    name = name.rpartition(".")[2]
    folded = _folded(name)
    for written, (op, recipe) in RECIPES.items():
        if _folded(written) == folded and op in known:
            return Lead((op,), recipe)
    entries = [
        (op, other) for op in OTHER_NAMES if op in known for other in OTHER_NAMES[op].split()
    ]
    exact = [op for op, other in entries if other == name and other != other.lower()]
    ours = [op for op in known if _folded(op) == folded]
    loose = [op for op, other in entries if _folded(other) == folded and other == other.lower()]
    return Lead(tuple(dict.fromkeys(exact or ours[:1] or loose)))


def hint(name: str, known: Collection[str]) -> str:
    """A sentence for the error about an unknown op, or nothing. It never guesses far."""
    name = name[:100]
    if (found := lead(name, known)).ops or _folded(name) in LOOKALIKES.split():
        return str(found)
    import difflib  # only an error needs it

    folded, by_folded = _folded(name), {_folded(each): each for each in reversed(list(known))}
    near = sorted(each for each in by_folded if len(folded) > 3 and _one_slip_apart(folded, each))
    near = near or difflib.get_close_matches(folded, by_folded, 1, 0.9)
    return str(Lead(tuple(by_folded[each] for each in near[:3])))


def _one_slip_apart(a: str, b: str) -> bool:
    """Whether one letter is added, dropped, changed, or swapped with the next."""
    while a and a[0] == b[:1]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])
