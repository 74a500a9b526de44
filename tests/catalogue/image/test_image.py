import io
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from opsreg import OpError, execute

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3) * 7


def encoded(pixels, file_format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, lossless=True)
    return np.frombuffer(file.getvalue(), np.uint8)


@pytest.mark.parametrize("file_format", ["BMP", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"])
def test_lossless_formats_return_their_pixels(file_format):
    data = encoded(PIXELS, file_format)
    assert_array_equal(execute("decode_image", data), PIXELS)
    assert_array_equal(execute("decode_image", data, pixel_format="bgr"), PIXELS[..., ::-1])


def test_grey_and_transparent_images_get_the_channels_asked_for():
    grey = PIXELS[..., 0]
    assert_array_equal(execute("decode_image", encoded(grey, "PNG")), np.dstack([grey] * 3))
    assert_array_equal(execute("decode_image", encoded(np.dstack([PIXELS, grey]), "PNG")), PIXELS)


def test_sixteen_bits_are_scaled_not_clipped():
    data = encoded(np.uint16([[0, 0x4040, 0xFFFF]]), "PNG")
    assert execute("decode_image", data, pixel_format="grayscale").tolist() == [[[0], [64], [255]]]


@pytest.mark.parametrize(
    "data", [np.uint8([]), np.uint8([1, 2, 3]), encoded(PIXELS, "PNG")[:50], encoded(PIXELS, "GIF")]
)
def test_what_cannot_be_decoded_is_an_empty_image(data):
    assert execute("decode_image", data).shape == (0, 0, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 100_000])
def test_a_huge_image_is_refused(side):
    with pytest.raises(OpError, match=r"at most \d+ pixels"):
        execute("decode_image", np.frombuffer(f"P6 {side} {side} 255 ".encode(), np.uint8))


def test_the_error_without_pillow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(OpError, match="extra `image`"):
        execute("decode_image", np.uint8([1]))
