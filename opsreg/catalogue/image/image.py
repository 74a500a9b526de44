"""Image files."""

import numpy as np

from opsreg.declaring import Attribute, Family, Input, Output, Sample

family = Family("image")

_PIXMAP = np.frombuffer(b"P6 2 1 255 \x00\x40\x80\xc0\xff\x10", np.uint8)

family.declare(
    "decode_image",
    """The pixels of a BMP, JPEG, JPEG 2000, PNG, PNM, TIFF or WebP file: (height, width, channels).

    Bytes that cannot be decoded give an image of height and width 0, as in ONNX. An image past
    `PIL.Image.MAX_IMAGE_PIXELS` is refused. It needs Pillow, which is opsreg's extra `image`.
    """,
    inputs=[Input("data", ["uint8"], "The bytes of the file.")],
    outputs=[Output("image", ["uint8"])],
    attributes=[Attribute("pixel_format", "str", "rgb", choices=["rgb", "bgr", "grayscale"])],
    shapes=lambda pixel_format: {
        "data": "bytes",
        "image": "_height _width " + ("1" if pixel_format == "grayscale" else "3"),
    },
    cpu_only=True,
    samples=[
        Sample(_PIXMAP),
        Sample(_PIXMAP, pixel_format="bgr"),
        Sample(_PIXMAP, pixel_format="grayscale"),
        Sample(_PIXMAP[:-2]),
    ],
)
