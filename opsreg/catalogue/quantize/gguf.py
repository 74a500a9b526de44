"""The block formats that GGUF files keep quantized weights in."""

import math

import numpy as np

from opsreg.core.dtypes import FLOATS
from opsreg.core.rules import shapes_differ
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("gguf")

_BYTES_BY_BLOCK_LENGTH = {
    32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
    | {"iq4_nl": 18, "mxfp4": 17},
    64: {"q2_0": 18, "nvfp4": 36},
    128: {"q1_0": 18},
    256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292}
    | {"iq1_s": 50, "iq1_m": 56, "iq2_xxs": 66, "iq2_xs": 74, "iq2_s": 82}
    | {"iq3_xxs": 98, "iq3_s": 110, "iq4_xs": 136, "tq1_0": 54, "tq2_0": 66},
}
BLOCKS = {
    f"gguf:{name}": (length, size)
    for length, sizes in _BYTES_BY_BLOCK_LENGTH.items()
    for name, size in sizes.items()
}
"""For each format, how many numbers a block holds, and in how many bytes."""


def whole_blocks(format: str, shape: tuple[int, ...]) -> None:
    """shape has one size or more, and its last is a whole number of blocks."""
    length = BLOCKS[format][0]
    if not shape or shape[-1] % length:
        raise Mismatch("shape", f"a last size that is a multiple of {length}", shape)


def byte_count(x: TensorSpec, format: str, shape: tuple[int, ...]) -> None:
    """x is a vector of exactly the bytes of those blocks."""
    length, size = BLOCKS[format]
    expected = (math.prod(shape) // length * size,)
    if shapes_differ(x.shape, expected):
        raise Mismatch("x", f"shape {expected}, for {shape} in {format}", f"shape {x.shape}")


def _bytes(count: int) -> np.ndarray:
    """Sample bytes, too small to make an infinite scale."""
    return (np.arange(count) * 37 % 41 + 28).astype(np.uint8)


family.declare(
    "dequantize_packed",
    "The numbers in a tensor of GGUF blocks. They are decoded in float32.",
    inputs=[Input("x", "uint8", "The blocks, with little-endian fields.")],
    outputs=[Output("y", FLOATS)],
    attributes=[
        Attribute("format", "str", choices=BLOCKS),
        Attribute("shape", "ints", doc="The result's shape.", range="[0, inf)"),
        Attribute("dtype", "dtype", "float32"),
    ],
    shapes={"x": "bytes", "y": "*shape"},
    dtype_of={"y": "dtype"},
    constraints=[whole_blocks, byte_count],
    samples=[
        *(
            Sample(_bytes(2 * size), format=name, shape=(2, length))
            for name, (length, size) in BLOCKS.items()
        ),
        Sample(_bytes(18), format="gguf:q4_0", shape=(2, 16), violates="whole_blocks"),
        Sample(_bytes(17), format="gguf:q4_0", shape=(32,), violates="byte_count"),
    ],
)
