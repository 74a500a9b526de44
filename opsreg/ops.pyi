# Generated from the declarations by `python -m scripts.generate`. Do not edit.
# fmt: off
# ruff: noqa
import builtins as _py
from collections.abc import Sequence as _Sequence
from typing import Any as _Any, SupportsFloat as _Float, SupportsIndex as _Int

def abs(x: _Any, *, out: _Any = None) -> _Any:
    """|x|. The slope at 0 is 0."""
def abs_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `abs`."""
def acos(x: _Any, *, out: _Any = None) -> _Any:
    """The inverse cosine, from 0 to pi, for x from -1 to 1."""
def acos_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `acos`."""
def acosh(x: _Any, *, out: _Any = None) -> _Any:
    """The inverse hyperbolic cosine, for x of 1 or more."""
def acosh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `acosh`."""
def adadelta_step(g: _Any, s: _Any, d: _Any, decay: _Float = 0.95, epsilon: _Float = 1e-06, *, out: _Any = None) -> _Any:
    """g * √(d + epsilon) / √(s + epsilon), where s averages g², and d the squared updates."""
def adagrad(rate: _Any, step: _Any, x: _Any, g: _Any, h: _Any, decay_factor: _Float = 0.0, epsilon: _Float = 1e-06, norm_coefficient: _Float = 0.0, *, out: _Any = None) -> _Any:
    """h gains g**2. Then x loses rate / (1 + step * decay_factor) * g / (sqrt(h) + epsilon).

    First, norm_coefficient * x is added to g."""
def adagrad_step(g: _Any, s: _Any, rate: _Any, epsilon: _Float = 1e-06, *, out: _Any = None) -> _Any:
    """rate * g / (√s + epsilon), where s is the sum of all g²."""
def adam(rate: _Any, step: _Any, x: _Any, g: _Any, v: _Any, h: _Any, alpha: _Float = 0.9, beta: _Float = 0.999, epsilon: _Float = 1e-06, norm_coefficient: _Float = 0.0, norm_coefficient_post: _Float = 0.0, *, out: _Any = None) -> _Any:
    """v and h move towards g and g**2, keeping alpha and beta of themselves. Then x loses
    rate * v / (sqrt(h) + epsilon), times sqrt(1 - beta**step) / (1 - alpha**step) after step 0.

    First, norm_coefficient * x is added to g."""
def adam_step(g: _Any, v: _Any, m: _Any, rate: _Any, step: _Any, beta1: _Float = 0.9, beta2: _Float = 0.999, epsilon: _Float = 1e-08, *, out: _Any = None) -> _Any:
    """Adam, with both corrections folded into the rate. v averages g², and m averages g."""
def adamax_step(g: _Any, u: _Any, m: _Any, rate: _Any, step: _Any, beta1: _Float = 0.9, beta2: _Float = 0.999, epsilon: _Float = 1e-32, *, out: _Any = None) -> _Any:
    """Adam, dividing by u, a decaying maximum of |g| to which epsilon is added."""
def add(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x + y."""
def add_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `add`."""
def affine_grid(theta: _Any, size: _Any, align_corners: _py.bool = False, *, out: _Any = None) -> _Any:
    """The grid for `grid_sample` that applies each affine matrix of theta to an image's pixels.

    The result has shape (batch, *lengths, n). A lone pixel lies at 0, or at -1 with align_corners."""
def affine_grid_bp(theta: _Any, size: _Any, g: _Any, align_corners: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `affine_grid`."""
def amsgrad_step(g: _Any, v: _Any, m: _Any, h: _Any, rate: _Any, step: _Any, beta1: _Float = 0.9, beta2: _Float = 0.999, epsilon: _Float = 1e-08, *, out: _Any = None) -> _Any:
    """`adam_step`, dividing by h, the largest v so far."""
def argmax(x: _Any, axis: _Int | None = None, keepdims: _py.bool = False, last: _py.bool = False, *, out: _Any = None) -> _Any:
    """The index of the maximum along an axis, or in the flattened array. NaN always wins."""
def argmin(x: _Any, axis: _Int | None = None, keepdims: _py.bool = False, last: _py.bool = False, *, out: _Any = None) -> _Any:
    """The index of the minimum along an axis, or in the flattened array. NaN always wins."""
def asin(x: _Any, *, out: _Any = None) -> _Any:
    """The inverse sine, from -pi/2 to pi/2, for x from -1 to 1."""
def asin_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `asin`."""
def asinh(x: _Any, *, out: _Any = None) -> _Any:
    """The inverse hyperbolic sine."""
def asinh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `asinh`."""
def atan(x: _Any, *, out: _Any = None) -> _Any:
    """The inverse tangent, from -pi/2 to pi/2."""
def atan2(y: _Any, x: _Any, *, out: _Any = None) -> _Any:
    """The angle of the point (x, y), from -π to π."""
def atan2_bp(y: _Any, x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `atan2`."""
def atan_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `atan`."""
def atanh(x: _Any, *, out: _Any = None) -> _Any:
    """The inverse hyperbolic tangent, for x from -1 to 1."""
def atanh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `atanh`."""
def attention(q: _Any, k: _Any, v: _Any, mask: _Any = None, past_key: _Any = None, past_value: _Any = None, key_lengths: _Any = None, causal: _py.bool = False, scale: _Float | None = None, q_heads: _Int | None = None, kv_heads: _Int | None = None, softcap: _Float = 0.0, left_window: _Int | None = None, right_window: _Int | None = None, pad_mask: _py.bool = False, present: _py.bool = False, scores: _py.str | None = None, *, out: _Any = None) -> _Any:
    """softmax(scale * q k' + mask) v, for each head. Adjacent heads of q share one of k and v.

    Each of q, k and v is (batch, heads, length, head size), or (batch, length, heads * head size)
    with its number of heads given. For `causal` and the windows, query i stands at key i, plus the
    length of the past, or plus key_lengths less the number of queries. A query that may see no key
    gives zeros."""
def attention_bp(q: _Any, k: _Any, v: _Any, mask: _Any, past_key: _Any, past_value: _Any, key_lengths: _Any, g: _Any, g_present_key: _Any = None, g_present_value: _Any = None, g_scores: _Any = None, causal: _py.bool = False, scale: _Float | None = None, q_heads: _Int | None = None, kv_heads: _Int | None = None, softcap: _Float = 0.0, left_window: _Int | None = None, right_window: _Int | None = None, pad_mask: _py.bool = False, present: _py.bool = False, scores: _py.str | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `attention`."""
def average_pool(x: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', ceil_mode: _py.bool = False, count_include_pad: _py.bool = False, *, out: _Any = None) -> _Any:
    """The mean of each window. The stride is 1 unless given."""
def average_pool_bp(x: _Any, g: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', ceil_mode: _py.bool = False, count_include_pad: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `average_pool`."""
def band_mask(shape: _Any, lowest: _Int | None = None, highest: _Int | None = None, dtype: _Any = ..., *, out: _Any = None) -> _Any:
    """Matrices with ones where column - row is from `lowest` to `highest`, and zeros elsewhere."""
def batch_norm(x: _Any, gain: _Any, bias: _Any, mean: _Any, variance: _Any, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, with statistics known beforehand.

    The parameters lie along axis 1, and along the axes after it if they have more than one.
    A vector x is one channel."""
def batch_norm_bp(x: _Any, gain: _Any, bias: _Any, mean: _Any, variance: _Any, g: _Any, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """The gradient of `batch_norm`."""
def batch_norm_training(x: _Any, gain: _Any, bias: _Any, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """`batch_norm` with the batch's own mean and population variance, which it also returns.

    They are in float32 or wider, since a variance easily overflows 16 bits."""
def batch_norm_training_bp(x: _Any, gain: _Any, bias: _Any, g: _Any, g_mean: _Any = None, g_variance: _Any = None, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """The gradient of `batch_norm_training`."""
def batch_to_space_nd(x: _Any, blocks: _Any, margins: _Any, *, out: _Any = None) -> _Any:
    """The inverse of `space_to_batch_nd`. It crops the margins."""
def batch_to_space_nd_bp(x: _Any, blocks: _Any, margins: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `batch_to_space_nd`."""
def bernoulli(p: _Any, dtype: _Any | None = None, seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """1 with probability p, else 0. A p below 0 or NaN counts as 0, and one above 1 as 1."""
def betainc(a: _Any, b: _Any, x: _Any, *, out: _Any = None) -> _Any:
    """The regularised incomplete beta function. Its slope in a and b is a difference quotient, good to about 9 digits, and has no derivative."""
def betainc_bp(a: _Any, b: _Any, x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `betainc`."""
def biasadd(x: _Any, bias: _Any, channels_first: _py.bool = False, *, out: _Any = None) -> _Any:
    """x plus a vector along its last axis, or along axis 1."""
bias_add = biasadd
def biasadd_bp(x: _Any, bias: _Any, g: _Any, channels_first: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `biasadd`."""
BiasAddGrad = biasadd_bp
def binarize(x: _Any, threshold: _Float = 0.0, *, out: _Any = None) -> _Any:
    """1 where x is above a threshold, and 0 elsewhere."""
def binary_cross_entropy(predictions: _Any, labels: _Any, weights: _Any = None, epsilon: _Float = 1e-07, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The cross-entropy of probabilities. epsilon is added inside each logarithm."""
def binary_cross_entropy_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, epsilon: _Float = 1e-07, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `binary_cross_entropy`."""
def bitcast(x: _Any, dtype: _Any, *, out: _Any = None) -> _Any:
    """The bits of x, read as another dtype of the same width."""
def bitwise_and(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """A bit is 1 where that of both x and y are."""
def bitwise_or(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """A bit is 1 where that of x or y is, or both are."""
def bitwise_xor(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """A bit is 1 where that of one of x and y is, but not both."""
def blackman_window(size: _Any, periodic: _py.bool = True, dtype: _Any = ..., *, out: _Any = None) -> _Any:
    """0.42 - 0.5 cos(t) + 0.08 cos(2 t), where t is 2 pi i / size, or 2 pi i / (size - 1) if not periodic.

    A symmetric window of one point is its peak."""
def boolean_and(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """True where both x and y are."""
def boolean_not(x: _Any, *, out: _Any = None) -> _Any:
    """True where x is false."""
def boolean_or(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """True where x or y is, or both are."""
def boolean_xor(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """True where one of x and y is, but not both."""
def broadcast_to(x: _Any, shape: _Any, *, out: _Any = None) -> _Any:
    """x broadcast with `shape`. As in ONNX, x keeps its size where `shape` has 1 or no axis."""
def broadcast_to_bp(x: _Any, shape: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `broadcast_to`."""
def cast(x: _Any, dtype: _Any, saturate: _py.bool = True, round_mode: _py.str = 'up', *, out: _Any = None) -> _Any:
    """x converted to another dtype, alike on every device.

    A float result is rounded once, to nearest even. An integer becomes a narrower one by keeping
    its low bits. A float becomes an integer by truncation, and NaN gives 0. Out of range, it gives
    the nearest integer of 32 or 64 bits, the low bits of that int32 for 8 or 16 bits, and 0 for 2
    or 4 bits, as in ml_dtypes. Strings (dtype object) are written as the shortest plain decimal
    that reads back the same, or as NaN, INF and -INF."""
def cast_bp(x: _Any, g: _Any, dtype: _Any, saturate: _py.bool = True, round_mode: _py.str = 'up', *, out: _Any = None) -> _Any:
    """The gradient of `cast`."""
def causal_conv(x: _Any, weights: _Any, bias: _Any = None, past_state: _Any = None, dilation: _Int = 1, activation: _py.str = 'none', *, out: _Any = None) -> _Any:
    """A depthwise convolution of x, of shape (batch, channels, length), that looks only back.

    A state is the last (taps - 1) * dilation samples, and is zeros at first."""
def causal_conv_bp(x: _Any, weights: _Any, bias: _Any, past_state: _Any, g: _Any, g_present_state: _Any, dilation: _Int = 1, activation: _py.str = 'none', *, out: _Any = None) -> _Any:
    """The gradient of `causal_conv`."""
def ceil(x: _Any, *, out: _Any = None) -> _Any:
    """The smallest whole number that is not below x. Its slope is 0."""
def ceil_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `ceil`."""
def celu(x: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """Continuously differentiable ELU: x above 0, else alpha * (exp(x / alpha) - 1)."""
def celu_bp(x: _Any, g: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """The gradient of `celu`."""
def cholesky(a: _Any, *, out: _Any = None) -> _Any:
    """The lower triangle y with y @ y.T = a. a must be positive definite, and nearly symmetric."""
def cholesky_bp(a: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `cholesky`."""
def clip(x: _Any, low: _Any = None, high: _Any = None, *, out: _Any = None) -> _Any:
    """min(max(x, low), high), so `high` wins where the bounds cross. The slope at a bound is 1."""
def clip_bp(x: _Any, low: _Any, high: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `clip`."""
def clip_by_global_norm(*xs: _Any, limit: _Float = 1.0, out: _Any = None) -> _Any:
    """The arrays, all scaled down alike if their joint Euclidean norm is above the limit."""
def clip_by_norm(x: _Any, limit: _Float = 1.0, axes: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """x, scaled down where its Euclidean norm over the axes is above the limit."""
def clip_by_norm_bp(x: _Any, g: _Any, limit: _Float = 1.0, axes: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `clip_by_norm`."""
def clipped_linear(x: _Any, alpha: _Float = 0.2, beta: _Float = 0.5, *, out: _Any = None) -> _Any:
    """alpha * x + beta, clipped to [0, 1]: `hardsigmoid` with any constants."""
def clipped_linear_bp(x: _Any, g: _Any, alpha: _Float = 0.2, beta: _Float = 0.5, *, out: _Any = None) -> _Any:
    """The gradient of `clipped_linear`."""
def compress(x: _Any, condition: _Any, axis: _Int | None = None, *, out: _Any = None) -> _Any:
    """The slices of x along an axis, or its flattened elements, where `condition` is true.

    What lies past the end of a short condition is dropped."""
def compress_bp(x: _Any, condition: _Any, g: _Any, axis: _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `compress`."""
def concat(*xs: _Any, axis: _Int = 0, out: _Any = None) -> _Any:
    """The arrays joined along an axis."""
def concat_bp(*xs: _Any, axis: _Int = 0, out: _Any = None) -> _Any:
    """The gradient of `concat`."""
def contract(a: _Any, b: _Any, a_axes: _Sequence[_Int] | _Int = (), b_axes: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """NumPy's tensordot: products summed over pairs of axes. The other axes of a come first."""
def contract_bp(a: _Any, b: _Any, g: _Any, a_axes: _Sequence[_Int] | _Int = (), b_axes: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """The gradient of `contract`."""
def conv(x: _Any, weights: _Any, bias: _Any = None, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', group: _Int = 1, *, out: _Any = None) -> _Any:
    """Convolution as neural networks mean it: a cross-correlation, padded with zeros.

    x is (batch, channels, *spatial) and weights is (outputs, channels / group, *kernel)."""
def conv_bp(x: _Any, weights: _Any, bias: _Any, g: _Any, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', group: _Int = 1, *, out: _Any = None) -> _Any:
    """The gradient of `conv`."""
def conv_integer(x: _Any, weights: _Any, x_zero_point: _Any = None, weights_zero_point: _Any = None, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', group: _Int = 1, *, out: _Any = None) -> _Any:
    """`conv` of x - x_zero_point and weights - weights_zero_point, in int32."""
def conv_transpose(x: _Any, weights: _Any, bias: _Any = None, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', group: _Int = 1, output_padding: _Sequence[_Int] | _Int = (), output_shape: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """The adjoint of `conv`: each element of x adds a scaled copy of the kernel to the output.

    weights is (channels, outputs / group, *kernel). pads are cut from the output. With SAME
    padding the output is stride times as large as x."""
def conv_transpose_bp(x: _Any, weights: _Any, bias: _Any, g: _Any, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', group: _Int = 1, output_padding: _Sequence[_Int] | _Int = (), output_shape: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """The gradient of `conv_transpose`."""
def cos(x: _Any, *, out: _Any = None) -> _Any:
    """The cosine of an angle in radians."""
def cos_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `cos`."""
def cosh(x: _Any, *, out: _Any = None) -> _Any:
    """The hyperbolic cosine."""
def cosh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `cosh`."""
def cosine_loss(predictions: _Any, labels: _Any, weights: _Any = None, axis: _Int = -1, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """1 - the dot product along an axis, which is kept. The vectors should have length 1."""
def cosine_loss_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, axis: _Int = -1, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `cosine_loss`."""
def count_in_bins(x: _Any, bounds: _Any = None, bins: _Int = 10, *, out: _Any = None) -> _Any:
    """A histogram of equal bins between the bounds, or between the extremes of x.

    A bin holds its lower edge. Values outside the bounds count in the end bins. NaN is refused."""
def count_values(x: _Any, weights: _Any = None, shortest: _Int = 0, longest: _Int | None = None, *, out: _Any = None) -> _Any:
    """How often 0, 1, 2 and so on occur in x, in int64, or else the sums of their weights.

    The length is the largest value plus 1, held between `shortest` and `longest`."""
def count_values_bp(x: _Any, weights: _Any, g: _Any, shortest: _Int = 0, longest: _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `count_values`."""
def couple_pairs(x: _Any, classes: _Int, *, out: _Any = None) -> _Any:
    """Each class's probability, from the probability in each pair that the first beats the second.

    The pairs are in the order (0, 1), (0, 2) ... (1, 2) .... This is the second method of Wu, Lin
    and Weng. It stops where LIBSVM does, once the residual is under 0.005 / classes."""
def crelu(x: _Any, *, out: _Any = None) -> _Any:
    """Concatenated ReLU: relu(x) and relu(-x), joined on the last axis."""
def crelu_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `crelu`."""
def crop_at_random(x: _Any, shape: _Any, seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """A box of x with this shape. Every place is as likely."""
def cross(a: _Any, b: _Any, *, out: _Any = None) -> _Any:
    """The cross product along the last axis."""
def cross_bp(a: _Any, b: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `cross`."""
def cube(x: _Any, *, out: _Any = None) -> _Any:
    """x * x * x."""
def cube_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `cube`."""
def cumprod(x: _Any, axis_input: _Any = None, exclusive: _py.bool = False, reverse: _py.bool = False, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The running product along an axis. Floats accumulate in float64, and integers wrap."""
def cumprod_bp(x: _Any, axis_input: _Any, g: _Any, exclusive: _py.bool = False, reverse: _py.bool = False, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `cumprod`."""
def cumsum(x: _Any, axis_input: _Any = None, exclusive: _py.bool = False, reverse: _py.bool = False, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The running sum along an axis. Floats accumulate in float64, and integers wrap."""
def cumsum_bp(x: _Any, axis_input: _Any, g: _Any, exclusive: _py.bool = False, reverse: _py.bool = False, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `cumsum`."""
def decode_image(data: _Any, pixel_format: _py.str = 'rgb', *, out: _Any = None) -> _Any:
    """The pixels of a BMP, JPEG, JPEG 2000, PNG, PNM, TIFF or WebP file: (height, width, channels).

    Bytes that cannot be decoded give an image of height and width 0, as in ONNX. An image past
    `PIL.Image.MAX_IMAGE_PIXELS` is refused. It needs Pillow, which is opsreg's extra `image`."""
def deform_conv(x: _Any, weights: _Any, offsets: _Any, bias: _Any = None, mask: _Any = None, strides: _Sequence[_Int] | _Int | None = None, dilations: _Sequence[_Int] | _Int | None = None, pads: _Sequence[_Int] | _Int | None = None, groups: _Int = 1, offset_groups: _Int = 1, *, out: _Any = None) -> _Any:
    """A convolution whose every tap is moved by `offsets` and scaled by `mask`.

    x is (batch, channels, *lengths). It is read by linear interpolation, with zeros outside."""
def deform_conv_bp(x: _Any, weights: _Any, offsets: _Any, bias: _Any, mask: _Any, g: _Any, strides: _Sequence[_Int] | _Int | None = None, dilations: _Sequence[_Int] | _Int | None = None, pads: _Sequence[_Int] | _Int | None = None, groups: _Int = 1, offset_groups: _Int = 1, *, out: _Any = None) -> _Any:
    """The gradient of `deform_conv`."""
def depth_to_space(x: _Any, block_size: _Int, mode: _py.str = 'DCR', *, out: _Any = None) -> _Any:
    """Spreads the channels of NCHW images into square blocks of pixels."""
def depth_to_space_bp(x: _Any, g: _Any, block_size: _Int, mode: _py.str = 'DCR', *, out: _Any = None) -> _Any:
    """The gradient of `depth_to_space`."""
def dequantize_linear(x: _Any, scale: _Any, zero_point: _Any = None, axis: _Int = 1, block_size: _Int = 0, dtype: _Any | None = None, *, out: _Any = None) -> _Any:
    """(x - zero_point) * scale."""
def dequantize_linear_bp(x: _Any, scale: _Any, zero_point: _Any, g: _Any, axis: _Int = 1, block_size: _Int = 0, dtype: _Any | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `dequantize_linear`."""
def dequantize_packed(x: _Any, format: _py.str, shape: _Sequence[_Int] | _Int, dtype: _Any = ..., *, out: _Any = None) -> _Any:
    """The numbers in a tensor of GGUF blocks. They are decoded in float32."""
def dft(x: _Any, length: _Any = None, axis: _Any = None, inverse: _py.bool = False, onesided: _py.bool = False, *, out: _Any = None) -> _Any:
    """The discrete Fourier transform of x, whose last axis is 1 (real) or 2 (real, imaginary).

    The inverse divides by the length. One-sided, a real signal of n points has n // 2 + 1 bins,
    and the inverse of m bins has 2 * (m - 1) points unless `length` says otherwise."""
def dft_bp(x: _Any, length: _Any, axis: _Any, g: _Any, inverse: _py.bool = False, onesided: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `dft`."""
def digamma(x: _Any, *, out: _Any = None) -> _Any:
    """The derivative of `lgamma`."""
def digamma_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `digamma`."""
def dilate(x: _Any, weights: _Any, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """Greyscale dilation: the maximum of x + weights over each window. The pads never win."""
def dilate_bp(x: _Any, weights: _Any, g: _Any, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """The gradient of `dilate`."""
def divide(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x / y. A quotient of integers is rounded towards 0, and their divisor must not be 0."""
div = divide
def divide_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `divide`."""
def draw_boxes(x: _Any, boxes: _Any, colours: _Any, *, out: _Any = None) -> _Any:
    """NHWC images with outlines one pixel wide. Box k has colour k, and the colours repeat."""
def draw_gamma(alpha: _Any, rate: _Any, seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """For each positive shape alpha and rate, a number from that gamma distribution."""
def draw_integers(shape: _Any, low: _Int = 0, *, high: _Int, dtype: _Any = ..., seed: _Int | None = None, out: _Any = None) -> _Any:
    """Integers drawn evenly from low up to, but not including, high."""
def draw_poisson(mean: _Any, seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """For each mean of 0 or more, a count from that Poisson distribution, in the dtype of the mean."""
def dropout(x: _Any, ratio: _Any = None, training: _Any = None, seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """x * mask / (1 - ratio), and the mask, which is false with probability ratio.

    With a seed, the mask is `numpy.random.RandomState(seed).uniform(size=x.shape) >= ratio`. The
    gradient of a graph uses the mask that was drawn. A call of `dropout_bp` draws it again, so it
    needs a seed."""
def dropout_bp(x: _Any, ratio: _Any, training: _Any, g: _Any, seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `dropout`."""
def dynamic_quantize_linear(x: _Any, *, out: _Any = None) -> _Any:
    """x in uint8, with the scale and zero point whose 256 codes span x and 0.

    If x holds nothing but 0, the scale is 1."""
def einsum(*xs: _Any, equation: _py.str, out: _Any = None) -> _Any:
    """A sum of products in Einstein's notation, as NumPy reads it. Integers wrap around."""
def einsum_bp(*xs: _Any, equation: _py.str, out: _Any = None) -> _Any:
    """The gradient of `einsum`."""
def elu(x: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """x above 0, else alpha * (exp(x) - 1). The slope at 0 is alpha."""
def elu_bp(x: _Any, g: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """The gradient of `elu`."""
def ensure(x: _Any, condition: _Any, argument: _py.str = 'x', expected: _py.str = 'values that meet the condition', *, out: _Any = None) -> _Any:
    """x, if the condition holds everywhere. Otherwise the call fails with an OpError."""
def ensure_bp(x: _Any, condition: _Any, g: _Any, argument: _py.str = 'x', expected: _py.str = 'values that meet the condition', *, out: _Any = None) -> _Any:
    """The gradient of `ensure`."""
def equals(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x == y. NaN equals nothing."""
def erf(x: _Any, *, out: _Any = None) -> _Any:
    """The error function."""
def erf_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `erf`."""
def exp(x: _Any, *, out: _Any = None) -> _Any:
    """e to the power x."""
def exp_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `exp`."""
def expand_dims(x: _Any, axes: _Any, *, out: _Any = None) -> _Any:
    """x with new axes of size 1. `axes` are their places in the result."""
def expand_dims_bp(x: _Any, axes: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `expand_dims`."""
def expm1(x: _Any, *, out: _Any = None) -> _Any:
    """exp(x) - 1, accurate near 0. A zero keeps its sign."""
def expm1_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `expm1`."""
def extract_patches(x: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), value: _Float = 0.0, *, out: _Any = None) -> _Any:
    """Every window of x, in shape (batch, channels, *kernel_shape, *windows)."""
def extract_patches_bp(x: _Any, g: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), value: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `extract_patches`."""
def eye_like(x: _Any, k: _Int = 0, dtype: _Any | None = None, *, out: _Any = None) -> _Any:
    """A matrix in the shape of x, with ones at [i, i + k] and zeros elsewhere."""
def fake_quantize(x: _Any, low: _Any, high: _Any, bits: _Int = 8, narrow: _py.bool = False, *, out: _Any = None) -> _Any:
    """x rounded, half up, to one of 2 ** bits even levels from about low to about high.

    The range is shifted so that 0 is a level. For training, see `fake_quantize_grad`."""
def fake_quantize_grad(x: _Any, low: _Any, high: _Any, g: _Any, bits: _Int = 8, narrow: _py.bool = False, *, out: _Any = None) -> _Any:
    """The straight-through estimate for `fake_quantize`: the gradient of its clipping alone."""
def fill(shape: _Any, value: _Any, *, out: _Any = None) -> _Any:
    """An array of the given shape with `value` everywhere."""
def fill_bp(shape: _Any, value: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `fill`."""
def flatten_2d(x: _Any, axis: _Int = 1, *, out: _Any = None) -> _Any:
    """x as a matrix. The axes before `axis` make its rows, and the others its columns."""
def flatten_2d_bp(x: _Any, g: _Any, axis: _Int = 1, *, out: _Any = None) -> _Any:
    """The gradient of `flatten_2d`."""
def flip(x: _Any, axes: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """x with its elements in reverse order along some axes, or along all."""
def flip_bp(x: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `flip`."""
def floor(x: _Any, *, out: _Any = None) -> _Any:
    """The largest whole number that is not above x. Its slope is 0."""
def floor_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `floor`."""
def floormod(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x - floor(x / y) * y, exactly: it has the sign of y, as with Python's %.

    An integer divisor of 0 is an error."""
def floormod_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `floormod`."""
def fmod(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x - trunc(x / y) * y, exactly: it has the sign of x, as in C.

    An integer divisor of 0 is an error."""
def fmod_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `fmod`."""
def fold(x: _Any, image_shape: _Any, block_shape: _Any, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """Adds the columns of x into an image, each as one sliding block. ONNX calls it Col2Im."""
def fold_bp(x: _Any, image_shape: _Any, block_shape: _Any, g: _Any, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """The gradient of `fold`."""
def forest_scores(x: _Any, leaves: _Any, roots: _Sequence[_Int] | _Int, features: _Sequence[_Int] | _Int, tests: _Sequence[_py.str], thresholds: _Sequence[_Float] | _Float, if_true: _Sequence[_Int] | _Int, if_false: _Sequence[_Int] | _Int, nan_is_true: _Sequence[_Int] | _Int = (), aggregate: _py.str = 'sum', *, out: _Any = None) -> _Any:
    """The rows of `leaves` that a row of x reaches in a forest of decision trees, combined.

    A node tests one feature and goes on to a child: node i for i >= 0, otherwise leaf -1 - i.
    `tree_ensemble` is the form in which a leaf has one score. Without trees, all scores are 0."""
def gather(x: _Any, indices: _Any, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The slices of x at `indices` along an axis, as `numpy.take` gives them.

    A negative index counts from the end. One outside the axis is an error."""
def gather_bp(x: _Any, indices: _Any, g: _Any, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `gather`."""
def gather_elements(x: _Any, indices: _Any, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """For each place in `indices`, x at that place but with the index as its position on `axis`."""
def gather_elements_bp(x: _Any, indices: _Any, g: _Any, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `gather_elements`."""
def gather_nd(x: _Any, indices: _Any, batch_dims: _Int = 0, *, out: _Any = None) -> _Any:
    """The elements or slices of x at the index tuples along the last axis of `indices`.

    The first `batch_dims` axes are shared, and the tuples index the axes after them."""
def gather_nd_bp(x: _Any, indices: _Any, g: _Any, batch_dims: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `gather_nd`."""
def geglu(x: _Any, value: _Any, approximate: _py.str = 'none', *, out: _Any = None) -> _Any:
    """gelu(x) * value."""
def geglu_bp(x: _Any, value: _Any, g: _Any, approximate: _py.str = 'none', *, out: _Any = None) -> _Any:
    """The gradient of `geglu`."""
def gelu(x: _Any, approximate: _py.str = 'none', *, out: _Any = None) -> _Any:
    """x times the normal distribution's CDF at x.

    The \"tanh\" form is x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 * x**3))). The \"sigmoid\" form is
    x * sigmoid(1.702 * x), which is what libnd4j calls gelu."""
def gelu_bp(x: _Any, g: _Any, approximate: _py.str = 'none', *, out: _Any = None) -> _Any:
    """The gradient of `gelu`."""
def global_average_pool(x: _Any, *, out: _Any = None) -> _Any:
    """The mean of each channel of each image. The spatial axes stay, with size 1."""
def global_average_pool_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `global_average_pool`."""
def global_lp_pool(x: _Any, p: _Float = 2.0, *, out: _Any = None) -> _Any:
    """The p-norm of each channel of each image. The spatial axes stay, with size 1."""
def global_lp_pool_bp(x: _Any, g: _Any, p: _Float = 2.0, *, out: _Any = None) -> _Any:
    """The gradient of `global_lp_pool`."""
def global_max_pool(x: _Any, *, out: _Any = None) -> _Any:
    """The largest element of each channel of each image. The spatial axes stay, with size 1."""
def global_max_pool_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `global_max_pool`."""
def greater(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x > y. False where either is NaN."""
def greater_equal(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x >= y. False where either is NaN."""
def grid_sample(x: _Any, grid: _Any, mode: _py.str = 'linear', padding: _py.str = 'zeros', align_corners: _py.bool = False, *, out: _Any = None) -> _Any:
    """x, of shape (batch, channels, *lengths), interpolated at the points of `grid`.

    A point's coordinates run from -1 to 1 across the image, and the last axis of x comes first.
    nearest rounds a tie to the even index. Interpolated integers are truncated, and saturate."""
def grid_sample_bp(x: _Any, grid: _Any, g: _Any, mode: _py.str = 'linear', padding: _py.str = 'zeros', align_corners: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `grid_sample`."""
def group_norm(x: _Any, gain: _Any, bias: _Any, groups: _Int, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """`instance_norm` with the moments taken over equal groups of neighbouring channels."""
def group_norm_bp(x: _Any, gain: _Any, bias: _Any, g: _Any, groups: _Int, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """The gradient of `group_norm`."""
def grouped_matmul(x: _Any, weights: _Any, groups: _Any, bias: _Any = None, transpose_weights: _py.bool = False, *, out: _Any = None) -> _Any:
    """y[m, s] = x[m] @ weights[groups[m, s]] + bias[groups[m, s]], as in a mixture of experts."""
def grouped_matmul_bp(x: _Any, weights: _Any, groups: _Any, bias: _Any, g: _Any, transpose_weights: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `grouped_matmul`."""
def gru(x: _Any, weights: _Any, recurrence: _Any, bias: _Any = None, lengths: _Any = None, initial_h: _Any = None, direction: _py.str = 'forward', batch_first: _py.bool = False, activations: _Sequence[_py.str] = ..., alphas: _Sequence[_Float] | _Float = (), betas: _Sequence[_Float] | _Float = (), clip: _Float | None = None, linear_before_reset: _py.bool = False, *, out: _Any = None) -> _Any:
    """A layer of gated recurrent units, with gates in the order update, reset, candidate.

    The activations are those of the gates and of the candidate. y holds every h.

    x is (steps, batch, features), y is (steps, directions, batch, hidden), and each state is
    (directions, batch, hidden). With batch_first, the batch axis comes first in all of them.
    Past the length of a sequence y is 0, and one whose entry in `lengths` is 0 ends in a state of 0."""
def gru_bp(x: _Any, weights: _Any, recurrence: _Any, bias: _Any, lengths: _Any, initial_h: _Any, g: _Any, g_h: _Any, direction: _py.str = 'forward', batch_first: _py.bool = False, activations: _Sequence[_py.str] = ..., alphas: _Sequence[_Float] | _Float = (), betas: _Sequence[_Float] | _Float = (), clip: _Float | None = None, linear_before_reset: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `gru`."""
def gru_cell(x: _Any, h: _Any, weights: _Any, recurrence: _Any, bias: _Any = None, *, out: _Any = None) -> _Any:
    """A GRU's step. The blocks are reset, update and candidate. h is reset before its product."""
def gru_cell_bp(x: _Any, h: _Any, weights: _Any, recurrence: _Any, bias: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `gru_cell`."""
def hamming_window(size: _Any, periodic: _py.bool = True, dtype: _Any = ..., alpha: _Float = 0.54, beta: _Float = 0.46, *, out: _Any = None) -> _Any:
    """alpha - beta cos(t), where t is 2 pi i / size, or 2 pi i / (size - 1) if not periodic.

    A symmetric window of one point is its peak."""
def hann_window(size: _Any, periodic: _py.bool = True, dtype: _Any = ..., *, out: _Any = None) -> _Any:
    """0.5 - 0.5 cos(t), where t is 2 pi i / size, or 2 pi i / (size - 1) if not periodic.

    A symmetric window of one point is its peak."""
def hardmax(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """1 at the first maximum along an axis, and 0 elsewhere."""
def hardsigmoid(x: _Any, *, out: _Any = None) -> _Any:
    """0.2 * x + 0.5, clipped to [0, 1]. The slope at both kinks is 0.2."""
hard_sigmoid = hardsigmoid
def hardsigmoid_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `hardsigmoid`."""
def hardswish(x: _Any, *, out: _Any = None) -> _Any:
    """x * clip(x / 6 + 0.5, 0, 1). The slope is 0 at -3 and 1 at 3."""
def hardswish_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `hardswish`."""
def hardtanh(x: _Any, *, out: _Any = None) -> _Any:
    """x clipped to [-1, 1]. The slope at both kinks is 1."""
def hardtanh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `hardtanh`."""
def hinge(predictions: _Any, labels: _Any, weights: _Any = None, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """max(0, 1 - (2 * labels - 1) * predictions), for labels of 0 and 1."""
def hinge_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `hinge`."""
def hsv_to_rgb(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The inverse of `rgb_to_hsv`. The hue wraps."""
def hsv_to_rgb_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `hsv_to_rgb`."""
def huber(predictions: _Any, labels: _Any, weights: _Any = None, delta: _Float = 1.0, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """Half the squared error up to an error of delta, and linear beyond."""
def huber_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, delta: _Float = 1.0, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `huber`."""
def identity(x: _Any, *, out: _Any = None) -> _Any:
    """A copy of x."""
linear = identity
def identity_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `identity`."""
LinearGrad = identity_bp
def igamma(a: _Any, x: _Any, *, out: _Any = None) -> _Any:
    """The regularised lower incomplete gamma function. Its slope in a is a difference quotient, good to about 9 digits, and has no derivative."""
def igamma_bp(a: _Any, x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `igamma`."""
def igammac(a: _Any, x: _Any, *, out: _Any = None) -> _Any:
    """1 - `igamma`, accurate in the tail."""
def igammac_bp(a: _Any, x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `igammac`."""
def instance_norm(x: _Any, gain: _Any, bias: _Any, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, over each channel of each image."""
def instance_norm_bp(x: _Any, gain: _Any, bias: _Any, g: _Any, epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """The gradient of `instance_norm`."""
def isinf(x: _Any, negative: _py.bool = True, positive: _py.bool = True, *, out: _Any = None) -> _Any:
    """True where x is infinite."""
def isnan(x: _Any, *, out: _Any = None) -> _Any:
    """True where x is NaN."""
def l1_loss(predictions: _Any, labels: _Any, weights: _Any = None, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """|predictions - labels|."""
def l1_loss_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `l1_loss`."""
def label_encode(x: _Any, keys: _Any, values: _Any, default: _Any, *, out: _Any = None) -> _Any:
    """The value of the key that each element equals, or the default.

    NaN equals NaN, and the last of equal keys counts."""
def layer_norm(x: _Any, gain: _Any, bias: _Any = None, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-05, channels_first: _py.bool = False, *, out: _Any = None) -> _Any:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, with the moments taken over `axes`.

    The variance is the population's. Where it and epsilon are both 0, the result is the bias."""
def layer_norm_bp(x: _Any, gain: _Any, bias: _Any, g: _Any, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-05, channels_first: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `layer_norm`."""
def layer_norm_statistics(x: _Any, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """The mean and 1 / sqrt(variance + epsilon) that `layer_norm` uses, in float32 or wider.

    The axes stay, with size 1."""
def layer_norm_statistics_bp(x: _Any, g: _Any, g_scale: _Any = None, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """The gradient of `layer_norm_statistics`."""
def leakyreluderivative(x: _Any, alpha: _Float = 0.01, *, out: _Any = None) -> _Any:
    """The slope of `lrelu` itself: alpha below 0, else 1."""
def least_squares(a: _Any, b: _Any, ridge: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The x that minimises |a @ x - b|² + ridge * |x|². Among several, it is the shortest."""
def least_squares_bp(a: _Any, b: _Any, g: _Any, ridge: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `least_squares`."""
def less(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x < y. False where either is NaN."""
def less_equal(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x <= y. False where either is NaN."""
def lgamma(x: _Any, *, out: _Any = None) -> _Any:
    """The logarithm of the magnitude of the gamma function."""
def lgamma_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `lgamma`."""
def linear_attention(q: _Any, k: _Any, v: _Any, past_state: _Any = None, decay: _Any = None, beta: _Any = None, *, q_heads: _Int, k_heads: _Int, v_heads: _Int | None = None, scale: _Float | None = None, trajectory: _py.bool = False, out: _Any = None) -> _Any:
    """Attention through a matrix S for each head of v, which each token updates and then reads.

    q, k and v are (batch, length, heads * head size). For each token: S *= exp(decay), if decay is
    given; u = beta * (v - S' k) if beta is given, else v; S += k u'; y = scale * S' q.
    Adjacent heads share a head of an input that has fewer."""
def linear_attention_bp(q: _Any, k: _Any, v: _Any, past_state: _Any, decay: _Any, beta: _Any, g: _Any, g_present_state: _Any, g_states: _Any = None, *, q_heads: _Int, k_heads: _Int, v_heads: _Int | None = None, scale: _Float | None = None, trajectory: _py.bool = False, out: _Any = None) -> _Any:
    """The gradient of `linear_attention`."""
def linspace(start: _Float, stop: _Float, count: _Int, dtype: _Any = ..., *, out: _Any = None) -> _Any:
    """`count` evenly spaced numbers from `start` to `stop`, both included."""
def local_response_norm(x: _Any, size: _Int, alpha: _Float = 0.0001, beta: _Float = 0.75, bias: _Float = 1.0, *, out: _Any = None) -> _Any:
    """x / (bias + alpha / size * the sum of squares over `size` channels) ** beta.

    The channels are those around each element's own, with one more after it if size is even."""
def local_response_norm_bp(x: _Any, g: _Any, size: _Int, alpha: _Float = 0.0001, beta: _Float = 0.75, bias: _Float = 1.0, *, out: _Any = None) -> _Any:
    """The gradient of `local_response_norm`."""
def log(x: _Any, *, out: _Any = None) -> _Any:
    """The natural logarithm."""
def log1p(x: _Any, *, out: _Any = None) -> _Any:
    """log(1 + x), accurate near 0. A zero keeps its sign."""
def log1p_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `log1p`."""
def log_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `log`."""
def log_matrix_determinant(a: _Any, *, out: _Any = None) -> _Any:
    """The logarithm of the determinant's magnitude."""
def log_matrix_determinant_bp(a: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `log_matrix_determinant`."""
def log_softmax(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """x - log(sum(exp(x))) along an axis. It stays finite where softmax underflows."""
def log_softmax_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `log_softmax`."""
def logcumsumexp(x: _Any, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """log(cumsum(exp(x))) along an axis, with no overflow or underflow in exp."""
def logcumsumexp_bp(x: _Any, g: _Any, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `logcumsumexp`."""
def logdet(a: _Any, *, out: _Any = None) -> _Any:
    """The logarithm of the determinant of a symmetric, positive definite matrix."""
def logdet_bp(a: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `logdet`."""
def lp_normalize(x: _Any, axis: _Int = -1, p: _Float = 2.0, *, out: _Any = None) -> _Any:
    """x divided by its p-norm along an axis, or 0 where that norm is 0."""
def lp_normalize_bp(x: _Any, g: _Any, axis: _Int = -1, p: _Float = 2.0, *, out: _Any = None) -> _Any:
    """The gradient of `lp_normalize`."""
def lp_pool(x: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', ceil_mode: _py.bool = False, p: _Float = 2.0, *, out: _Any = None) -> _Any:
    """The p-norm of each window. The stride is 1 unless given. The gradient at 0 is 0."""
def lp_pool_bp(x: _Any, g: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', ceil_mode: _py.bool = False, p: _Float = 2.0, *, out: _Any = None) -> _Any:
    """The gradient of `lp_pool`."""
def lrelu(x: _Any, alpha: _Float = 0.01, *, out: _Any = None) -> _Any:
    """Leaky ReLU: alpha * x below 0, else x. The slope at 0 is 1."""
leakyrelu = lrelu
def lrelu_bp(x: _Any, g: _Any, alpha: _Float = 0.01, *, out: _Any = None) -> _Any:
    """The gradient of `lrelu`."""
def lstm(x: _Any, weights: _Any, recurrence: _Any, bias: _Any = None, lengths: _Any = None, initial_h: _Any = None, initial_c: _Any = None, peepholes: _Any = None, direction: _py.str = 'forward', batch_first: _py.bool = False, activations: _Sequence[_py.str] = ..., alphas: _Sequence[_Float] | _Float = (), betas: _Sequence[_Float] | _Float = (), clip: _Float | None = None, input_forget: _py.bool = False, *, out: _Any = None) -> _Any:
    """A long short-term memory layer, with gates in the order input, output, forget, cell.

    The activations are those of the gates, the cell's input and its output. y holds every h.

    x is (steps, batch, features), y is (steps, directions, batch, hidden), and each state is
    (directions, batch, hidden). With batch_first, the batch axis comes first in all of them.
    Past the length of a sequence y is 0, and one whose entry in `lengths` is 0 ends in a state of 0."""
def lstm_bp(x: _Any, weights: _Any, recurrence: _Any, bias: _Any, lengths: _Any, initial_h: _Any, initial_c: _Any, peepholes: _Any, g: _Any, g_h: _Any, g_c: _Any, direction: _py.str = 'forward', batch_first: _py.bool = False, activations: _Sequence[_py.str] = ..., alphas: _Sequence[_Float] | _Float = (), betas: _Sequence[_Float] | _Float = (), clip: _Float | None = None, input_forget: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `lstm`."""
def lstm_cell(x: _Any, h: _Any, c: _Any, weights: _Any, recurrence: _Any, bias: _Any = None, peepholes: _Any = None, forget_bias: _Float = 0.0, cell_clip: _Float = 0.0, *, out: _Any = None) -> _Any:
    """An LSTM's step. The weights' blocks are input, forget, candidate and output."""
def lstm_cell_bp(x: _Any, h: _Any, c: _Any, weights: _Any, recurrence: _Any, bias: _Any, peepholes: _Any, g: _Any, g_new_c: _Any, forget_bias: _Float = 0.0, cell_clip: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `lstm_cell`."""
def lu_factors(a: _Any, *, out: _Any = None) -> _Any:
    """L below the diagonal and U from it, in one matrix, and the rows with a[rows] = L @ U. L has ones on its diagonal. A pivot of 0 is refused."""
def lu_factors_bp(a: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `lu_factors`."""
def matmul(x: _Any, y: _Any, transpose_x: _py.bool = False, transpose_y: _py.bool = False, transpose_z: _py.bool = False, alpha: _Float = 1.0, beta: _Float = 0.0, *, out: _Any = None) -> _Any:
    """alpha * (x @ y) + beta * (what `out` held). Batches broadcast and vectors work as in NumPy.

    The flags transpose the last two axes of x, y and the result, and do nothing to a vector.
    A beta other than 0 needs `out`."""
mmul = matmul
mMul = matmul
gemm = matmul
gemv = matmul
dot = matmul
def matmul_bp(x: _Any, y: _Any, g: _Any, transpose_x: _py.bool = False, transpose_y: _py.bool = False, transpose_z: _py.bool = False, alpha: _Float = 1.0, beta: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `matmul`."""
def matmul_integer(x: _Any, y: _Any, x_zero_point: _Any = None, y_zero_point: _Any = None, *, out: _Any = None) -> _Any:
    """(x - x_zero_point) @ (y - y_zero_point), in int32."""
def matmul_low_bit(x: _Any, codes: _Any, scales: _Any, zero_points: _Any = None, bits: _Int = 4, *, out: _Any = None) -> _Any:
    """x @ w, where w is (codes - zero_points) * scales, and is never all unpacked at once.

    Each column of w is cut into blocks that share a scale and a zero point. A byte holds several
    codes, the first in its lowest bits."""
def matrix_band(x: _Any, lowest: _Int | None = None, highest: _Int | None = None, *, out: _Any = None) -> _Any:
    """x where column - row is from `lowest` to `highest`, and 0 elsewhere."""
def matrix_band_bp(x: _Any, g: _Any, lowest: _Int | None = None, highest: _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `matrix_band`."""
def matrix_determinant(x: _Any, *, out: _Any = None) -> _Any:
    """The determinant of each matrix in the last two axes."""
def matrix_determinant_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `matrix_determinant`."""
def matrix_diag(x: _Any, *, out: _Any = None) -> _Any:
    """Square matrices with the last axis of x as their diagonal."""
def matrix_diag_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `matrix_diag`."""
def matrix_diag_part(x: _Any, *, out: _Any = None) -> _Any:
    """The diagonal of each matrix."""
def matrix_diag_part_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `matrix_diag_part`."""
def matrix_inverse(a: _Any, *, out: _Any = None) -> _Any:
    """The inverse. A matrix that is singular in float64 is refused."""
def matrix_inverse_bp(a: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `matrix_inverse`."""
def matrix_set_diag(x: _Any, diagonal: _Any, *, out: _Any = None) -> _Any:
    """x with new diagonals."""
def matrix_set_diag_bp(x: _Any, diagonal: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `matrix_set_diag`."""
def max_pool(x: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', ceil_mode: _py.bool = False, *, out: _Any = None) -> _Any:
    """The largest element of each window, padding apart. The stride is 1 unless given.

    The gradient goes to the first of equal elements."""
def max_pool_bp(x: _Any, g: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', ceil_mode: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `max_pool`."""
def max_pool_indices(x: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', ceil_mode: _py.bool = False, column_major: _py.bool = False, *, out: _Any = None) -> _Any:
    """Where `max_pool` finds each result, as an index into the flattened x.

    It is the first of equal elements, and -1 for a window that holds only padding."""
def max_roi_pool(x: _Any, rois: _Any, output_size: _Sequence[_Int] | _Int = (1, 1), spatial_scale: _Float = 1.0, *, out: _Any = None) -> _Any:
    """The maximum of x, of shape (batch, channels, height, width), in each bin of each region.

    Corners are rounded to whole pixels and belong to the region. A bin outside x gives 0."""
def max_roi_pool_bp(x: _Any, rois: _Any, g: _Any, output_size: _Sequence[_Int] | _Int = (1, 1), spatial_scale: _Float = 1.0, *, out: _Any = None) -> _Any:
    """The gradient of `max_roi_pool`."""
def max_unpool(x: _Any, indices: _Any, shape: _Any = None, *, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), out: _Any = None) -> _Any:
    """Zeros, with each element of x put back at its index from `max_pool_indices`.

    Where an index is repeated, the last element stays, and it alone has a gradient."""
def max_unpool_bp(x: _Any, indices: _Any, shape: _Any, g: _Any, kernel_shape: _Sequence[_Int] | _Int, strides: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """The gradient of `max_unpool`."""
def maximum(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """The larger of x and y, or NaN if either is. At a tie the gradient goes to x."""
def maximum_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `maximum`."""
def mean_and_variance(x: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The first two moments. The variance is the population's."""
def mean_and_variance_bp(x: _Any, g: _Any, g_variance: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `mean_and_variance`."""
def mean_variance_norm(x: _Any, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-09, *, out: _Any = None) -> _Any:
    """(x - mean) / (standard deviation + epsilon), with the moments taken over `axes`."""
def mean_variance_norm_bp(x: _Any, g: _Any, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-09, *, out: _Any = None) -> _Any:
    """The gradient of `mean_variance_norm`."""
def mel_weight_matrix(bands: _Any, dft_length: _Any, sample_rate: _Any, lower_edge_hertz: _Any, upper_edge_hertz: _Any, dtype: _Any = ..., *, out: _Any = None) -> _Any:
    """Triangular filters with peak 1, of shape (dft_length // 2 + 1, bands), on the mel scale.

    As in ONNX's own tests and runtimes, the corners are (upper - lower) / (bands + 2) mels apart,
    and each is put in bin floor((dft_length + 1) * hertz / sample_rate)."""
def minimum(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """The smaller of x and y, or NaN if either is. At a tie the gradient goes to x."""
def minimum_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `minimum`."""
def mish(x: _Any, *, out: _Any = None) -> _Any:
    """x * tanh(softplus(x))."""
def mish_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `mish`."""
def momentum(rate: _Any, step: _Any, x: _Any, g: _Any, v: _Any, alpha: _Float = 0.9, beta: _Float = 1.0, mode: _py.str = 'standard', norm_coefficient: _Float = 0.0, *, out: _Any = None) -> _Any:
    """v becomes alpha * v + beta * g, where beta is 1 at step 0. Then x loses rate * v, or with
    Nesterov's mode rate * (g + alpha * v).

    First, norm_coefficient * x is added to g."""
def mse_loss(predictions: _Any, labels: _Any, weights: _Any = None, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """(predictions - labels)²."""
def mse_loss_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `mse_loss`."""
def multinomial(logits: _Any, sample_size: _Int = 1, dtype: _Any = ..., seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """For each row of logits, classes drawn with replacement from the row's softmax."""
def multiply(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x * y."""
mul = multiply
def multiply_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `multiply`."""
def nadam_step(g: _Any, v: _Any, m: _Any, rate: _Any, step: _Any, beta1: _Float = 0.9, beta2: _Float = 0.999, epsilon: _Float = 1e-08, *, out: _Any = None) -> _Any:
    """Adam with Nesterov's look ahead. v is not corrected for its start at 0."""
def neg(x: _Any, *, out: _Any = None) -> _Any:
    """-x."""
def neg_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `neg`."""
def nesterov_step(g: _Any, v: _Any, rate: _Any, momentum: _Float = 0.9, *, out: _Any = None) -> _Any:
    """Nesterov's momentum. v is the velocity, which has the rate in it."""
def nll_loss(x: _Any, labels: _Any, weights: _Any = None, reduction: _py.str = 'mean', ignore_index: _Int | None = None, *, out: _Any = None) -> _Any:
    """Minus the element of x at each label, where x holds log-probabilities.

    x is (batch, classes, ...). The mean divides by the labels' total weight."""
def nll_loss_bp(x: _Any, labels: _Any, weights: _Any, g: _Any, reduction: _py.str = 'mean', ignore_index: _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `nll_loss`."""
def non_max_suppression(boxes: _Any, scores: _Any, max_per_class: _Any = None, iou_threshold: _Any = None, score_threshold: _Any = None, centered: _py.bool = False, *, out: _Any = None) -> _Any:
    """Rows of (image, class, box) for the boxes that no better one of their class overlaps.

    Boxes are taken from the highest score down, and of equal scores the first. One is dropped if
    its intersection over union with a box already taken is above iou_threshold, or its score is NaN
    or below score_threshold. The choice is sequential, so it is made on the CPU on any device."""
def nonzero(x: _Any, *, out: _Any = None) -> _Any:
    """The indices of the elements that are not 0 or empty, in C order: a row for each axis of x."""
def not_equals(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x != y. NaN differs from everything."""
def one_hot(indices: _Any, depth: _Any, values: _Any, axis: _Int = -1, from_end: _py.bool = True, *, out: _Any = None) -> _Any:
    """A new axis of size `depth`, with `values[1]` at each index and `values[0]` elsewhere.

    An index outside the axis marks no place. Floats are truncated."""
def one_hot_bp(indices: _Any, depth: _Any, values: _Any, g: _Any, axis: _Int = -1, from_end: _py.bool = True, *, out: _Any = None) -> _Any:
    """The gradient of `one_hot`."""
def ones_like(x: _Any, *, out: _Any = None) -> _Any:
    """Ones in the shape and dtype of x."""
ones_as = ones_like
def pad(x: _Any, pads: _Any, value: _Any = None, axes: _Any = None, mode: _py.str = 'constant', *, out: _Any = None) -> _Any:
    """x with a border of `value` (0 unless given), or of its own elements as in `numpy.pad`.

    `pads` has a row (before, after) for each of `axes`, or for every axis. As a vector, it is all
    the befores and then all the afters. A negative amount crops, before anything is added."""
def pad_bp(x: _Any, pads: _Any, value: _Any, axes: _Any, g: _Any, mode: _py.str = 'constant', *, out: _Any = None) -> _Any:
    """The gradient of `pad`."""
def pad_symmetric(x: _Any, pads: _Any, *, out: _Any = None) -> _Any:
    """x padded with its mirror image, which repeats the edge."""
def pad_symmetric_bp(x: _Any, pads: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `pad_symmetric`."""
def pairwise_mse_loss(predictions: _Any, labels: _Any, weights: _Any = None, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """For each item of a batch, the mean of (a - b)² over pairs of its errors. Axes are kept."""
def pairwise_mse_loss_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `pairwise_mse_loss`."""
def partition(x: _Any, ids: _Any, parts: _Int, *, out: _Any = None) -> _Any:
    """For each k below `parts`, the slices of x whose id is k, in their order."""
def partition_bp(x: _Any, ids: _Any, *g: _Any, parts: _Int, out: _Any = None) -> _Any:
    """The gradient of `partition`."""
def poisson_nll_loss(predictions: _Any, labels: _Any, weights: _Any = None, full: _py.bool = False, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """exp(predictions) - labels * predictions. `full` adds Stirling's ln(labels!) above 0."""
def poisson_nll_loss_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, full: _py.bool = False, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `poisson_nll_loss`."""
def polygamma(n: _Any, x: _Any, *, out: _Any = None) -> _Any:
    """Derivative n of `digamma`. n is a whole number, 0 or more, and has a gradient of 0."""
def polygamma_bp(n: _Any, x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `polygamma`."""
def pow(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x to the power y, in the dtype of x.

    An integer result is rounded towards 0, so 2 to the power -1 is 0. With two integers, 0 to a
    negative power is an error."""
def pow_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `pow`."""
def prelu(x: _Any, alpha: _Any, shared_axes: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """Parametric ReLU: alpha * x below 0, else x.

    alpha has as many elements as `x.shape[1:]` with 1 at each shared axis, and is reshaped to that
    in C order. As in libnd4j, a shared axis of 0 or less has rank - 1 added: **0 is the last axis
    and -1 the one before it**. An integer x takes alpha's dtype. The slope at 0 is 1."""
def prelu_bp(x: _Any, alpha: _Any, g: _Any, shared_axes: _Sequence[_Int] | _Int = (), *, out: _Any = None) -> _Any:
    """The gradient of `prelu`."""
def prelu_broadcast(x: _Any, slope: _Any, *, out: _Any = None) -> _Any:
    """Parametric ReLU whose slope broadcasts to x from the right, as in ONNX and DJL."""
def prelu_broadcast_bp(x: _Any, slope: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `prelu_broadcast`."""
def probit(x: _Any, *, out: _Any = None) -> _Any:
    """The value below which a standard normal variable falls with probability x."""
def qr(a: _Any, full: _py.bool = False, *, out: _Any = None) -> _Any:
    """q with orthonormal columns and upper triangular r, with q @ r = a."""
def qr_bp(a: _Any, g: _Any, g_r: _Any = None, full: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `qr`."""
def quantile(x: _Any, q: _Float = 0.5, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, method: _py.str = 'linear', *, out: _Any = None) -> _Any:
    """The value that a share q of the elements lie below. It is NaN if one of them is."""
def quantile_bp(x: _Any, g: _Any, q: _Float = 0.5, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, method: _py.str = 'linear', *, out: _Any = None) -> _Any:
    """The gradient of `quantile`."""
def quantize_linear(x: _Any, scale: _Any, zero_point: _Any = None, axis: _Int = 1, block_size: _Int = 0, dtype: _Any | None = None, precision: _Any | None = None, saturate: _py.bool = True, *, out: _Any = None) -> _Any:
    """x / scale, rounded to nearest even, plus zero_point, saturated to the codes' dtype.

    That dtype is `dtype`, or else zero_point's, or else uint8. NaN gives the integer code 0.

    In a graph or a definition, a gradient passes straight through this op and a
    `dequantize_linear` of its codes, except where x saturated. The scale's gradient is that of
    PyTorch's learnable fake quantization. A gradient through any other use of codes is refused."""
def quantized_conv(x: _Any, x_scale: _Any, x_zero_point: _Any, weights: _Any, weights_scale: _Any, weights_zero_point: _Any, z_scale: _Any, z_zero_point: _Any, bias: _Any = None, strides: _Sequence[_Int] | _Int = (), dilations: _Sequence[_Int] | _Int = (), pads: _Sequence[_Int] | _Int = (), auto_pad: _py.str = 'NOTSET', group: _Int = 1, *, out: _Any = None) -> _Any:
    """`conv` of what x and weights stand for, quantized by z's scale and zero point."""
def quantized_matmul(x: _Any, x_scale: _Any, x_zero_point: _Any, y: _Any, y_scale: _Any, y_zero_point: _Any, z_scale: _Any, z_zero_point: _Any, *, out: _Any = None) -> _Any:
    """The product of the matrices that x and y stand for, quantized by z's scale and zero point."""
def random_normal(shape: _Any, mean: _Float = 0.0, scale: _Float = 1.0, dtype: _Any = ..., seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """Numbers drawn from a normal distribution."""
def random_uniform(shape: _Any, low: _Float = 0.0, high: _Float = 1.0, dtype: _Any = ..., seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """Numbers drawn evenly from low up to, but not including, high."""
def range(start: _Any, limit: _Any, delta: _Any, *, out: _Any = None) -> _Any:
    """start + i * delta for i = 0, 1, 2 ..., stopping short of limit."""
def rational_pow(x: _Any, numerator: _Int = 2, denominator: _Int = 1, *, out: _Any = None) -> _Any:
    """x to a small whole or half power, by multiplication: quicker than `pow`, and it fuses."""
def rational_pow_bp(x: _Any, g: _Any, numerator: _Int = 2, denominator: _Int = 1, *, out: _Any = None) -> _Any:
    """The gradient of `rational_pow`."""
def rationaltanh(x: _Any, *, out: _Any = None) -> _Any:
    """1.7159 * sign(x) * (1 - 1 / (1 + u + u**2 + 1.41645 * u**4)), where u = |2x / 3|."""
rational_tanh = rationaltanh
def rationaltanh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `rationaltanh`."""
def reciprocal(x: _Any, *, out: _Any = None) -> _Any:
    """1 / x."""
def reciprocal_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `reciprocal`."""
def rectifiedtanh(x: _Any, *, out: _Any = None) -> _Any:
    """max(0, tanh(x)). The slope at 0 is 0."""
rectified_tanh = rectifiedtanh
def rectifiedtanh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `rectifiedtanh`."""
def reduce_logsum(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """log(sum(x)) over some axes."""
def reduce_logsum_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_logsum`."""
def reduce_logsumexp(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """log(sum(exp(x))) over some axes, with no overflow in exp."""
def reduce_logsumexp_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_logsumexp`."""
def reduce_max(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The maximum over some axes, or the lowest value if they are empty. Ties share the gradient."""
def reduce_max_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_max`."""
def reduce_mean(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The mean over some axes. That of integers is rounded towards 0."""
def reduce_mean_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_mean`."""
def reduce_min(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The minimum over some axes, or the highest value if they are empty. Ties share the gradient."""
def reduce_min_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_min`."""
def reduce_norm1(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """sum(abs(x)) over some axes."""
def reduce_norm1_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_norm1`."""
def reduce_norm2(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """sqrt(sum(x * x)) over some axes, with no overflow in the squares."""
def reduce_norm2_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_norm2`."""
def reduce_prod(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The product over some axes."""
def reduce_prod_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_prod`."""
def reduce_sqnorm(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """sum(x * x) over some axes."""
def reduce_sqnorm_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_sqnorm`."""
def reduce_sum(x: _Any, axes_input: _Any = None, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The sum over some axes. Floats are added in float64, and integers wrap."""
def reduce_sum_bp(x: _Any, axes_input: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reduce_sum`."""
def regex_full_match(x: _Any, pattern: _py.str, *, out: _Any = None) -> _Any:
    """Whether the whole of each string matches a pattern in RE2's syntax, in linear time.

    A code point may also be written as in Python, such as `\\u00e9`."""
def relu(x: _Any, cutoff: _Float = 0.0, *, out: _Any = None) -> _Any:
    """max(x, cutoff). The slope at the cutoff is 0."""
def relu6(x: _Any, cutoff: _Float = 0.0, *, out: _Any = None) -> _Any:
    """min(max(x, cutoff), 6). The slope at both kinks is 0."""
def relu6_bp(x: _Any, g: _Any, cutoff: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `relu6`."""
def relu_bp(x: _Any, g: _Any, cutoff: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `relu`."""
ReluGrad = relu_bp
def repeat_elements(x: _Any, counts: _Sequence[_Int] | _Int, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """x with each element along an axis repeated in place."""
def repeat_elements_bp(x: _Any, g: _Any, counts: _Sequence[_Int] | _Int, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `repeat_elements`."""
def resample(x: _Any, sizes: _Sequence[_Int] | _Int, axes: _Sequence[_Int] | _Int = (-2, -1), filter: _py.str = 'triangle', antialias: _py.bool = True, *, out: _Any = None) -> _Any:
    """x resized, with pixels as unit squares. Taps outside are dropped, and the rest rescaled."""
def resample_bp(x: _Any, g: _Any, sizes: _Sequence[_Int] | _Int, axes: _Sequence[_Int] | _Int = (-2, -1), filter: _py.str = 'triangle', antialias: _py.bool = True, *, out: _Any = None) -> _Any:
    """The gradient of `resample`."""
def reshape(x: _Any, shape: _Any, copy_zeros: _py.bool = False, *, out: _Any = None) -> _Any:
    """The elements of x, in C order, in another shape. A size of -1 takes what is left."""
def reshape_bp(x: _Any, shape: _Any, g: _Any, copy_zeros: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `reshape`."""
def resize(x: _Any, sizes: _Any = None, scales: _Any = None, roi: _Any = None, axes: _Sequence[_Int] | _Int | None = None, mode: _py.str = 'nearest', coordinates: _py.str = 'half_pixel', nearest_mode: _py.str = 'round_prefer_floor', aspect_ratio: _py.str = 'stretch', antialias: _py.bool = False, exclude_outside: _py.bool = False, cubic_coefficient: _Float = -0.75, extrapolation_value: _Float = 0.0, *, out: _Any = None) -> _Any:
    """x interpolated to new `sizes`, or to floor(length * scale) along each axis.

    `coordinates` places output index i on the input's axis of length n, resized to m:
    half_pixel at (i + 0.5) / scale - 0.5; pytorch_half_pixel likewise, but at 0 if m is 1;
    half_pixel_symmetric likewise, but centred where n * scale is not whole; asymmetric at
    i / scale; tf_half_pixel_for_nn at (i + 0.5) / scale; align_corners evenly from 0 to n - 1;
    tf_crop_and_resize evenly between the fractions of n - 1 in `roi`.
    Interpolated integers are rounded to the nearest, and saturate."""
def resize_bp(x: _Any, sizes: _Any, scales: _Any, roi: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, mode: _py.str = 'nearest', coordinates: _py.str = 'half_pixel', nearest_mode: _py.str = 'round_prefer_floor', aspect_ratio: _py.str = 'stretch', antialias: _py.bool = False, exclude_outside: _py.bool = False, cubic_coefficient: _Float = -0.75, extrapolation_value: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `resize`."""
def resize_crops(x: _Any, boxes: _Any, images: _Any, height: _Int, width: _Int, nearest: _py.bool = False, outside: _Float = 0.0, *, out: _Any = None) -> _Any:
    """Boxes of NHWC images, each sampled bilinearly or by the nearest pixel to one size."""
def resize_crops_bp(x: _Any, boxes: _Any, images: _Any, g: _Any, height: _Int, width: _Int, nearest: _py.bool = False, outside: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `resize_crops`."""
def reverse_sequence(x: _Any, lengths: _Any, time_axis: _Int = 0, batch_axis: _Int = 1, *, out: _Any = None) -> _Any:
    """x with the first `lengths[i]` steps of sequence i reversed."""
def reverse_sequence_bp(x: _Any, lengths: _Any, g: _Any, time_axis: _Int = 0, batch_axis: _Int = 1, *, out: _Any = None) -> _Any:
    """The gradient of `reverse_sequence`."""
def rgb_to_gray(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The luma. The axis stays, with size 1."""
def rgb_to_gray_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `rgb_to_gray`."""
def rgb_to_hsv(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """Hue from 0 to 1, saturation and value."""
def rgb_to_hsv_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `rgb_to_hsv`."""
def rgb_to_yiq(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """Luma and two colour differences, as in NTSC."""
def rgb_to_yiq_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `rgb_to_yiq`."""
def rgb_to_yuv(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """Luma and two colour differences, as in PAL."""
def rgb_to_yuv_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `rgb_to_yuv`."""
def rint(x: _Any, *, out: _Any = None) -> _Any:
    """The nearest whole number, or the even one at a tie. Its slope is 0."""
def rint_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `rint`."""
def rms_norm(x: _Any, gain: _Any, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """x / sqrt(mean(x ** 2) + epsilon) * gain, with the mean taken over `axes`.

    Where it and epsilon are both 0, the result is 0."""
def rms_norm_bp(x: _Any, gain: _Any, g: _Any, axes: _Sequence[_Int] | _Int = (-1,), epsilon: _Float = 1e-05, *, out: _Any = None) -> _Any:
    """The gradient of `rms_norm`."""
def rmsprop_step(g: _Any, s: _Any, rate: _Any, decay: _Float = 0.95, epsilon: _Float = 1e-08, *, out: _Any = None) -> _Any:
    """rate * g / (√s + epsilon), where s is a moving average of g²."""
def rnn(x: _Any, weights: _Any, recurrence: _Any, bias: _Any = None, lengths: _Any = None, initial_h: _Any = None, direction: _py.str = 'forward', batch_first: _py.bool = False, activations: _Sequence[_py.str] = ..., alphas: _Sequence[_Float] | _Float = (), betas: _Sequence[_Float] | _Float = (), clip: _Float | None = None, *, out: _Any = None) -> _Any:
    """An Elman layer: h = f(W x + R h + bias) at each step. y holds every h.

    x is (steps, batch, features), y is (steps, directions, batch, hidden), and each state is
    (directions, batch, hidden). With batch_first, the batch axis comes first in all of them.
    Past the length of a sequence y is 0, and one whose entry in `lengths` is 0 ends in a state of 0."""
def rnn_bp(x: _Any, weights: _Any, recurrence: _Any, bias: _Any, lengths: _Any, initial_h: _Any, g: _Any, g_h: _Any, direction: _py.str = 'forward', batch_first: _py.bool = False, activations: _Sequence[_py.str] = ..., alphas: _Sequence[_Float] | _Float = (), betas: _Sequence[_Float] | _Float = (), clip: _Float | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `rnn`."""
def roi_align(x: _Any, rois: _Any, batch_indices: _Any, output_size: _Sequence[_Int] | _Int = (1, 1), spatial_scale: _Float = 1.0, mode: _py.str = 'avg', sampling_ratio: _Int = 0, aligned: _py.bool = True, *, out: _Any = None) -> _Any:
    """Pools bilinear samples of x, of shape (batch, channels, height, width), over regions' bins.

    A sample more than a pixel outside x is 0. As in ONNX's own tests and runtimes, \"max\" takes the
    largest of the samples' weighted neighbours, not of their sums.
    Regions must be finite, and have at most 2**24 samples each."""
def roi_align_bp(x: _Any, rois: _Any, batch_indices: _Any, g: _Any, output_size: _Sequence[_Int] | _Int = (1, 1), spatial_scale: _Float = 1.0, mode: _py.str = 'avg', sampling_ratio: _Int = 0, aligned: _py.bool = True, *, out: _Any = None) -> _Any:
    """The gradient of `roi_align`."""
def roll_axes(x: _Any, shifts: _Sequence[_Int] | _Int, axes: _Sequence[_Int] | _Int, *, out: _Any = None) -> _Any:
    """x with its elements moved forward along axes. Those that leave the end enter the start."""
def roll_axes_bp(x: _Any, g: _Any, shifts: _Sequence[_Int] | _Int, axes: _Sequence[_Int] | _Int, *, out: _Any = None) -> _Any:
    """The gradient of `roll_axes`."""
def rotary_embedding(x: _Any, cos: _Any, sin: _Any, positions: _Any = None, heads: _Int | None = None, rotated: _Int | None = None, interleaved: _py.bool = False, *, out: _Any = None) -> _Any:
    """Rotates pairs of elements in each head of x by an angle for each token and pair.

    x is (batch, heads, length, head size), or (batch, length, heads * head size) with `heads`.
    cos and sin are (batch, length, pairs), or tables whose rows `positions` picks."""
def rotary_embedding_bp(x: _Any, cos: _Any, sin: _Any, positions: _Any, g: _Any, heads: _Int | None = None, rotated: _Int | None = None, interleaved: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `rotary_embedding`."""
def rshift_bits(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x >> y, in the dtype of x. The sign bit is copied in. A negative y, like one of the dtype's width or more, shifts every bit out."""
def scale_contrast(x: _Any, factor: _Float = 1.0, axes: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """x with its distance from the mean over some axes multiplied."""
def scale_contrast_bp(x: _Any, g: _Any, factor: _Float = 1.0, axes: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `scale_contrast`."""
def scale_saturation(x: _Any, factor: _Float = 1.0, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """RGB colours with their saturation multiplied, and held from 0 to 1."""
def scale_saturation_bp(x: _Any, g: _Any, factor: _Float = 1.0, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `scale_saturation`."""
def scaled_elu(x: _Any, alpha: _Float = 1.6732632423543772, gamma: _Float = 1.0507009873554805, *, out: _Any = None) -> _Any:
    """gamma * alpha * (exp(x) - 1) below 0, else gamma * x: `selu` with any constants."""
def scaled_elu_bp(x: _Any, g: _Any, alpha: _Float = 1.6732632423543772, gamma: _Float = 1.0507009873554805, *, out: _Any = None) -> _Any:
    """The gradient of `scaled_elu`."""
def scaled_swish(x: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """x * sigmoid(alpha * x): `swish` with any steepness."""
def scaled_swish_bp(x: _Any, g: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """The gradient of `scaled_swish`."""
def scatter_elements(x: _Any, indices: _Any, updates: _Any, axis: _Int = 0, reduction: _py.str = 'none', *, out: _Any = None) -> _Any:
    """A copy of x with `updates` written to the places that `gather_elements` would read."""
def scatter_elements_bp(x: _Any, indices: _Any, updates: _Any, g: _Any, axis: _Int = 0, reduction: _py.str = 'none', *, out: _Any = None) -> _Any:
    """The gradient of `scatter_elements`."""
def scatter_nd_update(x: _Any, indices: _Any, updates: _Any, reduction: _py.str = 'none', *, out: _Any = None) -> _Any:
    """A copy of x with `updates` written to the places that `gather_nd` would read."""
def scatter_nd_update_bp(x: _Any, indices: _Any, updates: _Any, g: _Any, reduction: _py.str = 'none', *, out: _Any = None) -> _Any:
    """The gradient of `scatter_nd_update`."""
def scatter_rows(x: _Any, ids: _Any, updates: _Any, reduction: _py.str = 'none', *, out: _Any = None) -> _Any:
    """A copy of x, with each row of updates combined into the row that its id names."""
def scatter_rows_bp(x: _Any, ids: _Any, updates: _Any, g: _Any, reduction: _py.str = 'none', *, out: _Any = None) -> _Any:
    """The gradient of `scatter_rows`."""
def segment_reduce(x: _Any, ids: _Any, reduction: _py.str = 'sum', count: _Int | None = None, empty: _Float | None = None, *, out: _Any = None) -> _Any:
    """Row k combines the slices of x whose id is k. The ids need not be sorted.

    The mean of integers is rounded towards 0."""
def segment_reduce_bp(x: _Any, ids: _Any, g: _Any, reduction: _py.str = 'sum', count: _Int | None = None, empty: _Float | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `segment_reduce`."""
def select(condition: _Any, x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x where the condition is true, else y. The other side's NaN or infinity does not leak in."""
where = select
def select_bp(condition: _Any, x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `select`."""
def selu(x: _Any, *, out: _Any = None) -> _Any:
    """Scaled ELU: 1.0507 * x above 0, else 1.0507 * 1.6733 * (exp(x) - 1)."""
def selu_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `selu`."""
def shape_of(x: _Any, start: _Int = 0, end: _Int | None = None, *, out: _Any = None) -> _Any:
    """`x.shape[start:end]`, as a vector."""
def shift_bits(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x << y, in the dtype of x. Bits that leave it are lost. A negative y, like one of the dtype's width or more, shifts every bit out."""
def shift_hue(x: _Any, turns: _Float = 0.0, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """RGB colours moved round the colour wheel."""
def shift_hue_bp(x: _Any, g: _Any, turns: _Float = 0.0, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `shift_hue`."""
def shrink(x: _Any, threshold: _Float = 0.5, bias: _Float = 0.0, *, out: _Any = None) -> _Any:
    """x + bias below -threshold, x - bias above threshold, and otherwise 0, even for NaN."""
def shrink_bp(x: _Any, g: _Any, threshold: _Float = 0.5, bias: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `shrink`."""
def shuffle(x: _Any, axis: _Int = 0, seed: _Int | None = None, *, out: _Any = None) -> _Any:
    """x with its slices along an axis in a random order."""
def sigmoid(x: _Any, *, out: _Any = None) -> _Any:
    """The logistic function, 1 / (1 + exp(-x))."""
def sigmoid_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `sigmoid`."""
def sigmoid_cross_entropy(predictions: _Any, labels: _Any, weights: _Any = None, smoothing: _Float = 0.0, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The cross-entropy of sigmoid(predictions). Smoothing moves the labels towards a half."""
def sigmoid_cross_entropy_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, smoothing: _Float = 0.0, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `sigmoid_cross_entropy`."""
def sign(x: _Any, *, out: _Any = None) -> _Any:
    """1 above 0, -1 below it, and otherwise x itself: 0 or NaN."""
def sign_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `sign`."""
def sin(x: _Any, *, out: _Any = None) -> _Any:
    """The sine of an angle in radians."""
def sin_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `sin`."""
def singular_values(a: _Any, *, out: _Any = None) -> _Any:
    """The singular values, largest first."""
def singular_values_bp(a: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `singular_values`."""
def sinh(x: _Any, *, out: _Any = None) -> _Any:
    """The hyperbolic sine."""
def sinh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `sinh`."""
def size(x: _Any, *, out: _Any = None) -> _Any:
    """The number of elements in x."""
def soft_cross_entropy(predictions: _Any, labels: _Any, weights: _Any = None, axis: _Int = -1, smoothing: _Float = 0.0, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The cross-entropy of softmax(predictions) against probabilities. The axis is kept."""
def soft_cross_entropy_bp(predictions: _Any, labels: _Any, weights: _Any, g: _Any, axis: _Int = -1, smoothing: _Float = 0.0, reduction: _py.str = 'mean', *, out: _Any = None) -> _Any:
    """The gradient of `soft_cross_entropy`."""
def softmax(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """exp(x) / sum(exp(x)) along an axis."""
def softmax_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `softmax`."""
def softmax_cross_entropy(x: _Any, labels: _Any, weights: _Any = None, reduction: _py.str = 'mean', ignore_index: _Int | None = None, *, out: _Any = None) -> _Any:
    """Minus the log of the softmax of x at each label.

    x is (batch, classes, ...). The mean divides by the labels' total weight."""
def softmax_cross_entropy_bp(x: _Any, labels: _Any, weights: _Any, g: _Any, reduction: _py.str = 'mean', ignore_index: _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `softmax_cross_entropy`."""
def softplus(x: _Any, *, out: _Any = None) -> _Any:
    """log(1 + exp(x))."""
def softplus_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `softplus`."""
SoftplusGrad = softplus_bp
def softsign(x: _Any, *, out: _Any = None) -> _Any:
    """x / (1 + |x|)."""
def softsign_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `softsign`."""
SoftsignGrad = softsign_bp
def solve(a: _Any, b: _Any, transpose: _py.bool = False, *, out: _Any = None) -> _Any:
    """The x with a @ x = b. A matrix that is singular in float64 is refused."""
def solve_bp(a: _Any, b: _Any, g: _Any, transpose: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `solve`."""
def space_to_batch_nd(x: _Any, blocks: _Any, margins: _Any, *, out: _Any = None) -> _Any:
    """Pads with zeros, and makes the offset within each block the slow part of the batch index."""
def space_to_batch_nd_bp(x: _Any, blocks: _Any, margins: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `space_to_batch_nd`."""
def space_to_depth(x: _Any, block_size: _Int, mode: _py.str = 'DCR', *, out: _Any = None) -> _Any:
    """Stacks square blocks of pixels of NCHW images into channels. It undoes `depth_to_space`."""
def space_to_depth_bp(x: _Any, g: _Any, block_size: _Int, mode: _py.str = 'DCR', *, out: _Any = None) -> _Any:
    """The gradient of `space_to_depth`."""
def split(x: _Any, sizes: _Any = None, parts: _Int | None = None, axis: _Int = 0, uneven: _py.bool = False, *, out: _Any = None) -> _Any:
    """x cut along an axis, into parts of the given sizes or into equal ones."""
def split_bp(x: _Any, sizes: _Any, *g: _Any, parts: _Int | None = None, axis: _Int = 0, uneven: _py.bool = False, out: _Any = None) -> _Any:
    """The gradient of `split`."""
def sqrt(x: _Any, *, out: _Any = None) -> _Any:
    """The square root."""
def sqrt_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `sqrt`."""
def sqrtm(a: _Any, *, out: _Any = None) -> _Any:
    """The principal square root. A matrix that has no real one is refused."""
def sqrtm_bp(a: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `sqrtm`."""
def squeeze(x: _Any, axes: _Any = None, *, out: _Any = None) -> _Any:
    """x without the given axes of size 1, or without any."""
def squeeze_bp(x: _Any, axes: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `squeeze`."""
def sru_cell(x: _Any, c: _Any, weights: _Any, bias: _Any, *, out: _Any = None) -> _Any:
    """A simple recurrent unit's step. The blocks are candidate, forget and reset."""
def sru_cell_bp(x: _Any, c: _Any, weights: _Any, bias: _Any, g: _Any, g_new_c: _Any = None, *, out: _Any = None) -> _Any:
    """The gradient of `sru_cell`."""
def stack(*xs: _Any, axis: _Int = 0, out: _Any = None) -> _Any:
    """The arrays joined along a new axis."""
def stack_bp(*xs: _Any, axis: _Int = 0, out: _Any = None) -> _Any:
    """The gradient of `stack`."""
def standard_deviation(x: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, correction: _Int = 0, *, out: _Any = None) -> _Any:
    """The square root of `variance`."""
def standard_deviation_bp(x: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, correction: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `standard_deviation`."""
def stft(x: _Any, frame_step: _Any, window: _Any = None, frame_length: _Any = None, onesided: _py.bool = True, *, out: _Any = None) -> _Any:
    """The transform of each windowed frame of x, in the shape (batch, frames, bins, 2).

    Frames start every `frame_step` samples, with no padding. A frame is `frame_length` long, or as
    long as the window, or else the whole signal."""
def stft_bp(x: _Any, frame_step: _Any, window: _Any, frame_length: _Any, g: _Any, onesided: _py.bool = True, *, out: _Any = None) -> _Any:
    """The gradient of `stft`."""
def stitch(x: _Any, ids: _Any, *, out: _Any = None) -> _Any:
    """Row k is the last slice of x whose id is k, or 0 if there is none."""
def stitch_bp(x: _Any, ids: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `stitch`."""
def stop_gradient(x: _Any, *, out: _Any = None) -> _Any:
    """A copy of x, through which no gradient passes."""
StopGradient = stop_gradient
def stop_gradient_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `stop_gradient`."""
def strided_slice(x: _Any, starts: _Any, ends: _Any, steps: _Any = None, axes: _Any = None, *, out: _Any = None) -> _Any:
    """`x[start:end:step]` along each of `axes`, or along the first axes.

    A negative bound counts from the end, and a bound outside the axis is moved to its edge."""
def strided_slice_bp(x: _Any, starts: _Any, ends: _Any, steps: _Any, axes: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `strided_slice`."""
def string_concat(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """Each string of x followed by that of y. They broadcast."""
def string_normalize(x: _Any, stopwords: _Sequence[_py.str] = (), case_sensitive: _py.bool = False, case: _py.str = 'none', *, out: _Any = None) -> _Any:
    """The words of x that are not stop words, in the given case. If none is left, one empty string.

    Case follows Unicode's rules, whatever the locale."""
def string_split(x: _Any, delimiter: _py.str = '', max_splits: _Int = -1, *, out: _Any = None) -> _Any:
    """The parts of each string along a new last axis, padded with empty strings, and their count."""
def subtract(x: _Any, y: _Any, *, out: _Any = None) -> _Any:
    """x - y."""
sub = subtract
def subtract_bp(x: _Any, y: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `subtract`."""
def suppress_overlapping(overlaps: _Any, scores: _Any, limit: _Int | None = None, threshold: _Float = 0.5, least_score: _Float = ..., *, out: _Any = None) -> _Any:
    """The boxes, best first, whose overlap with no better chosen box is above the threshold."""
def svd_factors(a: _Any, full: _py.bool = False, *, out: _Any = None) -> _Any:
    """The singular values s, and u and v with orthonormal columns, with u * s @ v.T = a.

    Where singular values are equal, the gradient is that of a function of the matrix, such as u @ v.T or u * f(s) @ v.T. One that depends on the choice of vectors is refused there."""
def svd_factors_bp(a: _Any, g: _Any, g_u: _Any = None, g_v: _Any = None, full: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `svd_factors`."""
def swiglu(x: _Any, value: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """x * sigmoid(alpha * x) * value."""
def swiglu_bp(x: _Any, value: _Any, g: _Any, alpha: _Float = 1.0, *, out: _Any = None) -> _Any:
    """The gradient of `swiglu`."""
def swish(x: _Any, *, out: _Any = None) -> _Any:
    """x * sigmoid(x), also known as SiLU."""
def swish_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `swish`."""
def tan(x: _Any, *, out: _Any = None) -> _Any:
    """The tangent of an angle in radians."""
def tan_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `tan`."""
def tanh(x: _Any, *, out: _Any = None) -> _Any:
    """The hyperbolic tangent."""
def tanh_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `tanh`."""
TanhGrad = tanh_bp
def tfidf_vectorize(x: _Any, pool_ints: _Sequence[_Int] | _Int = (), pool_strings: _Sequence[_py.str] = (), ngram_starts: _Sequence[_Int] | _Int = (0,), *, ngram_indexes: _Sequence[_Int] | _Int, weights: _Sequence[_Float] | _Float = (), min_length: _Int = 1, max_length: _Int = 1, max_skip: _Int = 0, mode: _py.str = 'tf', out: _Any = None) -> _Any:
    """Counts the n-grams of a pool in each row of tokens.

    The mode \"tf\" gives the counts, \"idf\" the weight of each n-gram that occurs, and \"tfidf\" the
    counts times the weights."""
def thresholdedrelu(x: _Any, theta: _Float = 0.0, *, out: _Any = None) -> _Any:
    """x above theta, else 0."""
def thresholdedrelu_bp(x: _Any, g: _Any, theta: _Float = 0.0, *, out: _Any = None) -> _Any:
    """The gradient of `thresholdedrelu`."""
def tile(x: _Any, repeats: _Any, *, out: _Any = None) -> _Any:
    """Copies of x side by side, `repeats[i]` of them along axis i."""
def tile_bp(x: _Any, repeats: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `tile`."""
def toggle_bits(x: _Any, *, out: _Any = None) -> _Any:
    """~x: every bit inverted."""
bitwise_not = toggle_bits
def top_k(x: _Any, k: _Any, axis: _Int = -1, largest: _py.bool = True, *, out: _Any = None) -> _Any:
    """The k largest or smallest elements along an axis, in order, and their indices.

    Among equals the lower index comes first. NaN is larger than every number."""
def top_k_bp(x: _Any, k: _Any, g: _Any, axis: _Int = -1, largest: _py.bool = True, *, out: _Any = None) -> _Any:
    """The gradient of `top_k`."""
def trace(x: _Any, *, out: _Any = None) -> _Any:
    """The sum of each matrix's diagonal."""
def trace_bp(x: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `trace`."""
def transpose(x: _Any, perm: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """x with its axes in the order `perm`, or reversed."""
permute = transpose
def transpose_bp(x: _Any, g: _Any, perm: _Sequence[_Int] | _Int | None = None, *, out: _Any = None) -> _Any:
    """The gradient of `transpose`."""
def tree_ensemble(x: _Any, roots: _Sequence[_Int] | _Int, features: _Sequence[_Int] | _Int, tests: _Sequence[_py.str], thresholds: _Sequence[_Float] | _Float, if_true: _Sequence[_Int] | _Int, if_false: _Sequence[_Int] | _Int, nan_is_true: _Sequence[_Int] | _Int = (), members: _Sequence[_Float] | _Float = (), member_nodes: _Sequence[_Int] | _Int = (), *, leaf_targets: _Sequence[_Int] | _Int, leaf_weights: _Sequence[_Float] | _Float, targets: _Int = 1, aggregate: _py.str = 'sum', transform: _py.str = 'none', out: _Any = None) -> _Any:
    """The scores that a forest of decision trees gives each row of features.

    A node tests one feature and goes on to a child: node i for i >= 0, otherwise leaf -1 - i.
    Each leaf that is reached gives its weight to one target. A target that gets none scores 0."""
def triangular_solve(a: _Any, b: _Any, lower: _py.bool = True, transpose: _py.bool = False, *, out: _Any = None) -> _Any:
    """`solve` for a triangular a. The other triangle is ignored. A 0 on the diagonal is refused."""
def triangular_solve_bp(a: _Any, b: _Any, g: _Any, lower: _py.bool = True, transpose: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `triangular_solve`."""
def trilu(x: _Any, k: _Any = None, upper: _py.bool = True, *, out: _Any = None) -> _Any:
    """The upper or lower triangle of each matrix, up to and with [i, i + k]. The rest is 0."""
def trilu_bp(x: _Any, k: _Any, g: _Any, upper: _py.bool = True, *, out: _Any = None) -> _Any:
    """The gradient of `trilu`."""
def unique_all(x: _Any, axis: _Int | None = None, sorted: _py.bool = True, *, out: _Any = None) -> _Any:
    """The distinct elements of x, or its distinct slices along an axis. All NaNs are one value."""
def unstack(x: _Any, axis: _Int = 0, *, out: _Any = None) -> _Any:
    """One array for each position along an axis, without that axis."""
def unstack_bp(x: _Any, *g: _Any, axis: _Int = 0, out: _Any = None) -> _Any:
    """The gradient of `unstack`."""
def update_cache(cache: _Any, update: _Any, starts: _Any = None, axis: _Int = -2, circular: _py.bool = False, *, out: _Any = None) -> _Any:
    """The cache, with `update` written along an axis from each sequence's own start."""
tensor_scatter = update_cache
def update_cache_bp(cache: _Any, update: _Any, starts: _Any, g: _Any, axis: _Int = -2, circular: _py.bool = False, *, out: _Any = None) -> _Any:
    """The gradient of `update_cache`."""
def variance(x: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, correction: _Int = 0, *, out: _Any = None) -> _Any:
    """The mean square of the distance from the mean."""
def variance_bp(x: _Any, g: _Any, axes: _Sequence[_Int] | _Int | None = None, keepdims: _py.bool = False, correction: _Int = 0, *, out: _Any = None) -> _Any:
    """The gradient of `variance`."""
def wrapping_matmul(x: _Any, y: _Any, transpose_x: _py.bool = False, transpose_y: _py.bool = False, *, out: _Any = None) -> _Any:
    """`matmul` for integers, in their own dtype: a sum that overflows wraps around."""
def yiq_to_rgb(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The inverse of `rgb_to_yiq`."""
def yiq_to_rgb_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `yiq_to_rgb`."""
def yuv_to_rgb(x: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The inverse of `rgb_to_yuv`."""
def yuv_to_rgb_bp(x: _Any, g: _Any, axis: _Int = -1, *, out: _Any = None) -> _Any:
    """The gradient of `yuv_to_rgb`."""
def zeros_like(x: _Any, *, out: _Any = None) -> _Any:
    """Zeros, or empty strings, in the shape and dtype of x."""
zeros_as = zeros_like
def zeta(x: _Any, q: _Any, *, out: _Any = None) -> _Any:
    """Hurwitz's zeta function: the sum of (k + q) ** -x for k from 0. Its slope in x is a difference quotient, good to about 9 digits, and has no derivative."""
def zeta_bp(x: _Any, q: _Any, g: _Any, *, out: _Any = None) -> _Any:
    """The gradient of `zeta`."""
