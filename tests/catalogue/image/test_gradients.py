"""The gradients of resizing and sampling, against PyTorch's autograd in float64."""

import itertools
import math

import numpy as np
import pytest

from opsreg import execute, get_op
from tests.helpers import slow
from tests.moving import ints
from tests.pytorch import assert_matches_pytorch, functional

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


@pytest.mark.parametrize("sizes", [(11, 4), (3, 16), (9,), (3, 8, 5)])
@pytest.mark.parametrize(
    ("peer", "ours"),
    [
        ({"mode": "nearest"}, {"coordinates": "asymmetric", "nearest_mode": "floor"}),
        ({"mode": "nearest-exact"}, {"nearest_mode": "round_prefer_ceil"}),
        ({}, {"mode": "linear"}),
        ({"align_corners": True}, {"mode": "linear", "coordinates": "align_corners"}),
        ({"mode": "bicubic"}, {"mode": "cubic"}),
        ({"antialias": True}, {"mode": "linear", "antialias": True, "exclude_outside": True}),
        (
            {"mode": "bicubic", "antialias": True},
            {
                "mode": "cubic",
                "antialias": True,
                "exclude_outside": True,
                "cubic_coefficient": -0.5,
            },
        ),
    ],
)
def test_resize(sizes, peer, ours):
    if len(sizes) != 2 and (ours.get("mode") == "cubic" or "antialias" in ours):
        sizes = (sizes[0], 2)  # PyTorch has these for images alone

    def interpolate(x, *_):
        return functional().interpolate(x, sizes, **{"mode": LINEAR[len(sizes)], **peer})

    shape, axes = (2, 3, *(7, 7, 3)[: len(sizes)]), tuple(range(2, 2 + len(sizes)))
    assert_matches_pytorch("resize", interpolate, shape, ints(sizes), None, None, axes=axes, **ours)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_gradient_of_resize_is_its_transpose_in_all_coordinates(mode):
    rng = np.random.default_rng(0)
    choices = next(a.choices for a in get_op("resize").attributes if a.name == "coordinates")
    host = None, np.array([1.7, 0.6]), np.array([-0.3, 0.2, 0.9, 1.4])
    for coordinates, flag in itertools.product(choices, [False, True]):
        options = {"mode": mode, "coordinates": coordinates, "antialias": flag}
        units = np.eye(20).reshape(20, 4, 5)
        columns = execute("resize", units, *host, axes=(1, 2), exclude_outside=flag, **options)
        g = rng.normal(size=columns.shape[1:])
        dx = execute("resize_bp", units[0], *host, g, exclude_outside=flag, **options)
        np.testing.assert_allclose(dx.ravel(), (columns * g).sum(axis=(1, 2)), atol=1e-13)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, align_corners):
    def peer(x, grid):
        name = mode if mode == "nearest" else f"bi{mode}"
        return functional().grid_sample(x, grid, name, padding, align_corners)

    rng = np.random.default_rng(0)
    for lengths in [(4, 5), (1, 3), (3, 4, 2)][: 2 if mode == "cubic" else 3]:
        grid = rng.normal(size=(2, *(5, 6, 2)[: len(lengths)], len(lengths))) * 1.5
        grid[0, 0, :2] = np.reshape([-1, 1], (2, *[1] * (len(lengths) - 1)))
        options = {"mode": mode, "padding": padding, "align_corners": align_corners}
        assert_matches_pytorch("grid_sample", peer, (2, 3, *lengths), grid, **options)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (3, 1, 2, 5, 3)])
def test_affine_grid(size, align_corners):
    def peer(theta, _):
        return functional().affine_grid(theta, size, align_corners)

    theta = (size[0], len(size) - 2, len(size) - 1)
    assert_matches_pytorch("affine_grid", peer, theta, ints(size), align_corners=align_corners)


def _neighbours(image, point):
    """Each weighted neighbour of a point in an image of shape (channels, *lengths)."""
    for corner in itertools.product(*[(int(p.floor()), int(p.floor()) + 1) for p in point]):
        signs = [1 if i <= p else -1 for i, p in zip(corner, point, strict=True)]
        weight = math.prod(1 - s * (p - i) for s, i, p in zip(signs, corner, point, strict=True))
        inside = all(0 <= i < n for i, n in zip(corner, image.shape[1:], strict=True))
        yield weight * (image[:, *corner] if inside else image.new_zeros(len(image)))


@pytest.mark.parametrize(("aligned", "ratio"), [(True, 0), (False, 2)])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode, aligned, ratio):
    torch, bins = pytest.importorskip("torch"), (2, 1)

    def pooled(image, roi):
        start, end = roi.reshape(2, 2).flip(1) * 0.5 - 0.5 * aligned
        extent = end - start if aligned else (end - start).clamp(min=1)
        counts = [ratio or int((extent[axis] / bins[axis]).ceil()) for axis in (0, 1)]
        lengths, steps = (
            torch.tensor(image.shape[1:]),
            extent / torch.tensor(np.multiply(bins, counts)),
        )
        for where in np.ndindex(bins):
            terms = []
            for sample in np.ndindex(*counts):
                point = start + torch.tensor(np.multiply(where, counts) + sample + 0.5) * steps
                near = ((point >= -1) & (point <= lengths)).all()
                point = point.clamp(min=0).minimum(lengths - 1)
                terms += [term * near for term in _neighbours(image, point)]
            terms = torch.stack(terms)
            yield terms.max(0).values if mode == "max" else terms.sum(0) / math.prod(counts)

    def peer(x, rois, images):
        rows = [torch.stack([*pooled(x[i], roi)], 1) for i, roi in zip(images, rois, strict=True)]
        return torch.stack(rows).reshape(3, 2, *bins)

    rois = np.array([[0.7, 1.1, 5.3, 6.9], [-4.3, 2.2, 3.1, 11.7], [3.1, 3.3, 4.2, 3.9]])
    options = {"mode": mode, "aligned": aligned, "sampling_ratio": ratio, "spatial_scale": 0.5}
    inputs = (2, 2, 4, 5), rois, ints([1, 0, 1])
    assert_matches_pytorch("roi_align", peer, *inputs, output_size=bins, **options)


def test_max_roi_pool_gives_each_bin_to_its_first_maximum():
    torch = pytest.importorskip("torch")

    def peer(x, rois):
        crops = (x[n, :, t : b + 1, left : r + 1] for n, left, t, r, b in rois.long().tolist())
        pooled = [functional().adaptive_max_pool2d(crop, (2, 3)) for crop in crops]
        return torch.stack(pooled) + 0 * rois.sum()

    x = np.random.default_rng(0).integers(0, 4, (2, 3, 7, 8)).astype(float)
    rois = np.array([[1.0, 0, 1, 6, 5], [0, 2, 2, 3, 2], [1, 1, 0, 7, 6]])
    assert_matches_pytorch("max_roi_pool", peer, x, rois, output_size=(2, 3))


def test_a_bin_outside_the_image_has_no_gradient():
    x, rois = np.ones((1, 1, 2, 2)), np.array([[0.0, 0, 0, 3, 1]])
    dx, _ = execute("max_roi_pool_bp", x, rois, np.ones((1, 1, 1, 2)), output_size=(1, 2))
    assert dx.ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("x", "kernel", "output", "options"),
    [
        ((2, 4, 3, 4), (2, 2), (2, 2), {"strides": (1, 2), "groups": 2}),
        ((1, 4, 5), (2,), (5,), {"dilations": (2,), "pads": (2, 0), "offset_groups": 2}),
    ],
)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias and mask"])
def test_deform_conv(x, kernel, output, options, extras):
    torch, n, size = pytest.importorskip("torch"), len(kernel), math.prod(kernel)
    groups, sets = options.get("groups", 1), options.get("offset_groups", 1)
    strides, dilations = (np.array(options.get(name, 1)) for name in ("strides", "dilations"))

    def column(image, offsets, mask, where):
        for group, part in enumerate(image.chunk(sets)):
            taps = []
            for tap, place in enumerate(np.ndindex(kernel), group * size):
                regular = where * strides + place * dilations - options.get("pads", [0])[0]
                point = torch.tensor(regular) + offsets[tap * n : tap * n + n]
                taps.append(sum(_neighbours(part, point)) * (1 if mask is None else mask[tap]))
            yield torch.stack(taps, 1)

    def peer(x, weights, offsets, bias, mask):
        y = x.new_zeros(len(x), 2, *output)
        for i, *where in np.ndindex(len(x), *output):
            at = (i, slice(None), *where)
            its_mask = None if mask is None else mask[at]
            patch = torch.cat([*column(x[i], offsets[at], its_mask, np.array(where))])
            y[at] = (
                weights.reshape(groups, 2 // groups, -1) @ patch.reshape(groups, -1, 1)
            ).ravel()
        return y if bias is None else y + bias.reshape(2, *[1] * n)

    inputs = x, (2, x[1] // groups, *kernel), (x[0], sets * size * n, *output)
    optional = ((2,), (x[0], sets * size, *output)) if extras else (None, None)
    assert_matches_pytorch("deform_conv", peer, *inputs, *optional, **options)


@pytest.mark.parametrize("kernel", ["portable", *slow("cpu")])
@pytest.mark.parametrize(
    ("offset", "mask", "g", "expected"),
    [
        (0.5, 2.0, 3.0, (6.0, 4.5, 6.0)),
        (math.nan, 2.0, 3.0, (0.0, math.nan, 0.0)),
        (math.nan, 2.0, 0.0, (0.0, 0.0, 0.0)),
        (0.5, math.nan, 0.0, (0.0, 0.0, 0.0)),
        (0.5, 0.0, math.nan, (math.nan,) * 3),
    ],
)
def test_deform_conv_propagates_nan_unless_g_is_0(offset, mask, g, expected, kernel):
    """One tap reads between the pixels 1 and 2. A tap at NaN lies on no pixel."""
    x, weights = np.array([[[1.0, 2.0]]]), np.ones((1, 1, 1))
    offsets, masks, upstream = (np.full((1, 1, 1), each) for each in (offset, mask, g))
    inputs = x, weights, offsets, None, masks, upstream
    dx, _, doffsets, dmask = execute("deform_conv_bp", *inputs, strides=2, kernel=kernel)
    np.testing.assert_array_equal((dx.sum(), dmask.item(), doffsets.item()), expected)


@pytest.mark.slow
def test_cubic_sampling_of_a_volume_has_the_slope_of_its_values():
    """A point has 64 neighbours, which is as many axes as a NumPy array can have."""
    rng = np.random.default_rng(0)
    x, grid = rng.normal(size=(1, 2, 3, 4, 5)), rng.uniform(-1, 1, (1, 1, 1, 2, 3))
    g, step = rng.normal(size=(1, 2, 1, 1, 2)), rng.normal(size=grid.shape) * 1e-6
    _, dgrid = execute("grid_sample_bp", x, grid, g, mode="cubic", kernel="portable")
    ahead, behind = (execute("grid_sample", x, grid + each, mode="cubic") for each in (step, -step))
    np.testing.assert_allclose((dgrid * step).sum(), ((ahead - behind) * g).sum() / 2, rtol=1e-6)
