"""Decoding image files, with Pillow."""

import io
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.limits import require_size

from ..support import portable

# Pillow knows many more, and hands some of them to other programs.
FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        message = "decode_image needs Pillow: install opsreg with its extra `image`"
        raise OpError(message, op="decode_image") from error
    return Image


def _pixels(pillow: Any, data: bytes, mode: str) -> Array:
    with pillow.open(io.BytesIO(data), formats=FORMATS) as image:
        if image.width * image.height > (pillow.MAX_IMAGE_PIXELS or np.inf):
            raise pillow.DecompressionBombError  # Pillow only warns, up to twice its limit
        require_size((image.height, image.width, len(mode)), np.dtype(np.uint8))
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
            high_bytes = (np.asarray(image) >> 8).clip(0, 255).astype(np.uint8)
            return np.array(pillow.fromarray(high_bytes).convert(mode))
        return np.array(image.convert(mode))


@portable()
def decode_image(xp: Any, data: Array, *, pixel_format: str) -> Array:
    pillow = _pillow()
    mode = "L" if pixel_format == "grayscale" else "RGB"
    try:
        pixels = _pixels(pillow, data.tobytes(), mode)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        expected = f"an image of at most {pillow.MAX_IMAGE_PIXELS} pixels"
        raise Mismatch("data", expected, "a larger one") from None
    except OpError:
        raise
    except Exception:  # ONNX asks for an empty image whatever the cause, and decoders raise many
        return np.zeros((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "bgr" else np.atleast_3d(pixels)
