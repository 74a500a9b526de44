"""Products with weights that stay packed, a few bits each."""

import numpy as np

from opsreg.core.dtypes import FLOATS
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample, TensorSpec

family = Family("low_bit")


def blocks_cover_rows(x: TensorSpec, codes: TensorSpec, bits: int) -> None:
    """A column's blocks cover a row of x. Only the last may be partly unused."""
    length, (_, blocks, size) = x.shape[-1], codes.shape
    if isinstance(length, int) and isinstance(blocks, int) and isinstance(size, int):
        each = size * 8 // bits
        if not each or -(-length // each) != blocks:
            expected = f"blocks that just cover the {length} elements in a row of x"
            raise Mismatch("codes", expected, f"{blocks} of {each} codes")


_CODES = (np.arange(24) * 73 + 131).astype(np.uint8).reshape(3, 2, 4)

family.declare(
    "matmul_low_bit",
    """x @ w, where w is (codes - zero_points) * scales, and is never all unpacked at once.

    Each column of w is cut into blocks that share a scale and a zero point. A byte holds several
    codes, the first in its lowest bits.
    """,
    inputs=[
        "x",
        Input("codes", "uint8", "Shape (columns, blocks, bytes of a block)."),
        "scales",
        Input("zero_points", FLOATS + "uint8", "2 ** (bits - 1) if absent.", optional=True),
    ],
    attributes=[Attribute("bits", "int", 4, "The width of a code.", choices=(2, 4, 8))],
    shapes={
        "x": "*rows length",
        "codes": "columns blocks bytes",
        **dict.fromkeys(["scales", "zero_points"], "columns blocks"),
        "y": "*rows columns",
    },
    dtype_of={"y": "x"},
    constraints=[blocks_cover_rows],
    samples=[
        Sample((2, 5, 16), _CODES, (3, 2), None),
        Sample((2, 19), _CODES, (3, 2), _CODES[..., 0] % 4, bits=2),
        Sample((7,), _CODES, (3, 2), (3, 2), bits=8),
        Sample((17,), _CODES, (3, 2), None, violates="blocks_cover_rows"),
    ],
)
