"""Fourier transforms and their windows. A last axis of 2 holds real and imaginary parts."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import common_dtype, known_number, one_number
from opsreg.catalogue.composing import Tensor, along, positions, widened
from opsreg.catalogue.host_inputs import host_integers
from opsreg.core.dtypes import REALS, DType
from opsreg.core.rules import differ, normal_axis
from opsreg.core.spec import Dim
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("signal")


def _bins(length: Dim, onesided: bool) -> Dim:
    if not onesided:
        return length
    return length // 2 + 1 if isinstance(length, int) else None


def _signals(onesided: bool, inverse: bool) -> dict[str, Any]:
    real, complex_ = "... _points 1", "... _points 2"
    if not onesided:
        return {"x": [real, complex_], "y": complex_}
    return {"x": complex_, "y": real} if inverse else {"x": real, "y": complex_}


def _signal_axis(x: TensorSpec, axis: TensorSpec | None) -> int:
    return normal_axis(-2 if axis is None else axis.contents.item(), x.rank)


def axis_is_a_signal(x: TensorSpec, axis: TensorSpec | None) -> None:
    """axis is an axis of x, other than the last."""
    if _signal_axis(x, axis) == x.rank - 1:
        raise Mismatch("axis", "any but the last, which holds real and imaginary parts", "the last")


def _transform_length(size: Dim, length: TensorSpec | None, real_result: bool) -> Dim:
    if length is not None:
        return known_number(length)  # type: ignore[no-any-return]
    if real_result:
        return 2 * (size - 1) if isinstance(size, int) else None
    return size


def has_points(
    x: TensorSpec, length: TensorSpec | None, axis: TensorSpec | None, onesided: bool, inverse: bool
) -> None:
    """The transform has one or more points."""
    points = _transform_length(x.shape[_signal_axis(x, axis)], length, onesided and inverse)
    if isinstance(points, int) and points < 1:
        raise Mismatch("x", "a transform of 1 or more points", f"{points}, for shape {x.shape}")


def _transformed(
    x: TensorSpec, length: TensorSpec | None, axis: TensorSpec | None, onesided: bool, inverse: bool
) -> TensorSpec:
    real_result = onesided and inverse
    parts = 1 if real_result else 2
    if axis is not None and axis.value is None:
        return TensorSpec((*[None] * (x.rank - 1), parts), x.dtype)
    shape, along = list(x.shape[:-1]), _signal_axis(x, axis)
    points = _transform_length(shape[along], length, real_result)
    shape[along] = _bins(points, onesided and not inverse)
    return TensorSpec((*shape, parts), x.dtype)


def _dft_adjoint(g: Tensor, points: int, axis: int, inverse: bool, onesided: bool) -> Tensor:
    """The adjoint of a transform is the opposite one, but for its scale."""
    weights = 1
    if onesided:  # the inner bins stand for their mirror images too
        bins = along(positions(g, points // 2 + 1), axis, g.ndim)
        weights = ((bins > 0) & (2 * bins < points)).astype(g.dtype) + 1
    if inverse:
        return ops.dft(g, None, axis, onesided=onesided) / points * weights
    g = g / weights if onesided else g
    return ops.dft(g, points, axis, inverse=True, onesided=onesided) * points


def _dft_gradient(
    x: Tensor, length: Tensor, axis: Tensor, g: Tensor, *, inverse: bool, onesided: bool
) -> Tensor:
    axis = _signal_axis(x.spec, None if axis is None else axis.spec)
    points = g.shape[axis]
    if onesided and not inverse:
        points = x.shape[axis] if length is None else length.spec.contents.item()
    d = _dft_adjoint(widened(g, x)[0], points, axis, inverse, onesided)
    cuts = [x.shape[each] - d.shape[each] for each in (axis, -1)]
    return ops.pad(d, [0, 0, *cuts], None, [axis, -1])


family.declare(
    "dft",
    """The discrete Fourier transform of x, whose last axis is 1 (real) or 2 (real, imaginary).

    The inverse divides by the length. One-sided, a real signal of n points has n // 2 + 1 bins,
    and the inverse of m bins has 2 * (m - 1) points unless `length` says otherwise.
    """,
    inputs=[
        "x",
        host_integers("length", "The signal is cut or padded with zeros to this.", optional=True),
        host_integers("axis", "-2 if absent.", optional=True),
    ],
    attributes=[Attribute("inverse", "bool", False), Attribute("onesided", "bool", False)],
    shapes=_signals,
    constraints=[one_number("length", 1), one_number("axis"), axis_is_a_signal, has_points],
    infer=_transformed,
    gradient_rule=_dft_gradient,
    samples=[
        Sample((2, 6, 2), None, None),
        Sample((5, 2, 1), np.array(8), np.array(0), inverse=True),
        Sample((2, 7, 1), np.array(5), None, onesided=True),
        Sample((2, 4, 2), None, None, onesided=True, inverse=True),
        Sample((4, 2), None, np.array(-1), violates="axis_is_a_signal"),
        Sample((0, 2), None, None, violates="has_points"),
    ],
)


def _frame_length(x: TensorSpec, window: TensorSpec | None, given: TensorSpec | None) -> Dim:
    length: Dim = None if given is None else known_number(given)
    if window is not None and length is None:
        return window.shape[0]
    return x.shape[1] if given is None else length


def frame_fits(x: TensorSpec, window: TensorSpec | None, frame_length: TensorSpec | None) -> None:
    """The window is as long as a frame, which is not empty and no longer than the signal."""
    stated = None if frame_length is None else known_number(frame_length)
    if window is not None and differ(window.shape[0], stated):
        raise Mismatch("window", f"shape ({stated},), as in frame_length", f"shape {window.shape}")
    length, total = _frame_length(x, window, frame_length), x.shape[1]
    if length == 0 or (isinstance(length, int) and isinstance(total, int) and length > total):
        raise Mismatch("frame_length", f"1 to {total}, the length of the signal", length)


def _spectrogram(
    x: TensorSpec,
    frame_step: TensorSpec,
    window: TensorSpec | None,
    frame_length: TensorSpec | None,
    onesided: bool,
) -> TensorSpec:
    length, total = _frame_length(x, window, frame_length), x.shape[1]
    frames = None
    if isinstance(total, int) and isinstance(length, int) and (step := known_number(frame_step)):
        frames = (total - length) // step + 1
    return TensorSpec((x.shape[0], frames, _bins(length, onesided), 2), common_dtype(x, window))


def _stft_gradient(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor,
    frame_length: Tensor,
    g: Tensor,
    *,
    onesided: bool,
) -> tuple[Tensor, Tensor]:
    signal = x if x.ndim == 3 else x[..., None]
    (_, total, parts), count = signal.shape, g.shape[1]
    length = total if frame_length is None else frame_length.spec.contents.item()
    length = length if window is None else window.shape[0]
    d = _dft_adjoint(widened(g, x)[0], length, 2, False, onesided)[..., :parts]
    starts = positions(g, count) * ops.reshape(frame_step.astype("int64"), [])
    places, dwindow = starts[:, None] + positions(g, length), None
    if window is not None:
        dwindow = ops.reduce_sum(d * ops.gather(signal, places, axis=1), axes=(0, 1, 3))
        d = d * window[:, None]
    return ops.reshape(ops.gather_bp(signal, places, d, axis=1), list(x.shape)), dwindow


_STEP = np.array(3)

family.declare(
    "stft",
    """The transform of each windowed frame of x, in the shape (batch, frames, bins, 2).

    Frames start every `frame_step` samples, with no padding. A frame is `frame_length` long, or as
    long as the window, or else the whole signal.
    """,
    inputs=[
        "x",
        host_integers("frame_step"),
        Input("window", optional=True),
        host_integers("frame_length", optional=True),
    ],
    attributes=[Attribute("onesided", "bool", True)],
    shapes=lambda onesided: {
        "x": ["batch length", "batch length 1", *["batch length 2"] * (not onesided)],
        "window": "frame",
        "y": "batch _frames _bins 2",
    },
    constraints=[one_number("frame_step", 1), one_number("frame_length", 1), frame_fits],
    infer=_spectrogram,
    gradient=True,
    gradient_rule=_stft_gradient,
    samples=[
        Sample((2, 12, 1), _STEP, (5,), None),
        Sample((1, 9, 2), _STEP, None, np.array(4), onesided=False),
        Sample((2, 6), _STEP, None, None),
        Sample((1, 9), _STEP, (10,), None, violates="frame_fits"),
    ],
)


_DTYPE = Attribute("dtype", "dtype", "float32")


def _declare_window(name: str, formula: str, *attributes: Attribute, **sample: Any) -> None:
    family.declare(
        name,
        f"{formula}, where t is 2 pi i / size, or 2 pi i / (size - 1) if not periodic.\n\n"
        "A symmetric window of one point is its peak.",
        inputs=[host_integers("size")],
        outputs=[Output("window", REALS)],
        attributes=[Attribute("periodic", "bool", True), _DTYPE, *attributes],
        shapes={"window": "_size"},
        dtype_of={"window": "dtype"},
        constraints=[one_number("size", 0)],
        infer=lambda size, dtype: TensorSpec((known_number(size),), dtype),
        samples=[
            Sample(np.array(8)),
            Sample(np.array(5), periodic=False, dtype="float64", **sample),
            Sample(np.array(1), periodic=False),
        ],
    )


_declare_window("hann_window", "0.5 - 0.5 cos(t)")
_declare_window("blackman_window", "0.42 - 0.5 cos(t) + 0.08 cos(2 t)")
_declare_window(
    "hamming_window",
    "alpha - beta cos(t)",
    Attribute("alpha", "float", 0.54),
    Attribute("beta", "float", 0.46),
    alpha=0.75,
    beta=0.25,
)


def band_valid(
    sample_rate: TensorSpec, lower_edge_hertz: TensorSpec, upper_edge_hertz: TensorSpec
) -> None:
    """The upper edge is no lower than the lower one, and no higher than the sample rate."""
    lower, upper = lower_edge_hertz.contents.item(), upper_edge_hertz.contents.item()
    if not lower <= upper <= sample_rate.contents.item():
        raise Mismatch("upper_edge_hertz", f"{lower} to {sample_rate.contents.item()}", upper)


def _filter_bank(bands: TensorSpec, dft_length: TensorSpec, dtype: DType) -> TensorSpec:
    return TensorSpec((_bins(known_number(dft_length), True), known_number(bands)), dtype)


family.declare(
    "mel_weight_matrix",
    """Triangular filters with peak 1, of shape (dft_length // 2 + 1, bands), on the mel scale.

    As in ONNX's own tests and runtimes, the corners are (upper - lower) / (bands + 2) mels apart,
    and each is put in bin floor((dft_length + 1) * hertz / sample_rate).
    """,
    inputs=[
        *map(host_integers, ["bands", "dft_length", "sample_rate"]),
        Input("lower_edge_hertz", REALS, host=True),
        Input("upper_edge_hertz", REALS, host=True),
    ],
    outputs=[Output("weights", REALS)],
    attributes=[_DTYPE],
    shapes={"weights": "_bins _bands"},
    dtype_of={"weights": "dtype"},
    constraints=[
        one_number("bands", 0),
        one_number("dft_length", 1),
        one_number("sample_rate", 1),
        one_number("lower_edge_hertz", 0),
        one_number("upper_edge_hertz"),
        band_valid,
    ],
    infer=_filter_bank,
    samples=[
        Sample(*map(np.array, (5, 64, 8192, 128.0, 4096.0))),
        Sample(*map(np.array, (8, 15, 8192, 0.0, 2048.0)), dtype="float64"),
        Sample(*map(np.array, (4, 16, 64, 16.0, 8.0)), violates="band_valid"),
    ],
)
