"""Products with weights that stay packed, a few bits each."""

import numpy as np

from opsreg.catalogue.checks import expect_shape
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Sample
from opsreg.core.rules import rank_at_least, rank_is
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("low_bit")


def bits_valid(bits: int) -> None:
    """bits is 2, 4 or 8."""
    if bits not in (2, 4, 8):
        raise Mismatch("bits", "2, 4 or 8", bits)


def blocks_cover_rows(x: TensorSpec, codes: TensorSpec, bits: int) -> None:
    """A column's blocks cover a row of x. Only the last may be partly unused."""
    length, (_, blocks, size) = x.shape[-1], codes.shape
    if isinstance(length, int) and isinstance(blocks, int) and isinstance(size, int):
        each = size * 8 // bits
        if not each or -(-length // each) != blocks:
            expected = f"blocks that just cover the {length} elements in a row of x"
            raise Mismatch("codes", expected, f"{blocks} of {each} codes")


def one_per_block(codes: TensorSpec, scales: TensorSpec, zero_points: TensorSpec | None) -> None:
    """scales and zero_points have a value for each block."""
    expect_shape("scales", scales, codes.shape[:2], "columns, blocks")
    expect_shape("zero_points", zero_points, codes.shape[:2], "columns, blocks")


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
    attributes=[Attribute("bits", "int", 4, "The width of a code.")],
    constraints=[
        rank_at_least("x", 1),
        rank_is("codes", 3),
        bits_valid,
        blocks_cover_rows,
        one_per_block,
    ],
    infer=lambda x, codes: TensorSpec((*x.shape[:-1], codes.shape[0]), x.dtype),
    samples=[
        Sample((2, 5, 16), _CODES, (3, 2), None),
        Sample((2, 19), _CODES, (3, 2), _CODES[..., 0] % 4, bits=2),
        Sample((7,), _CODES, (3, 2), (3, 2), bits=8),
        Sample((), _CODES, (3, 2), None, violates="x_rank"),
        Sample((16,), _CODES[0], (3, 2), None, violates="codes_rank"),
        Sample((16,), _CODES, (3, 2), None, bits=3, violates="bits_valid"),
        Sample((17,), _CODES, (3, 2), None, violates="blocks_cover_rows"),
        Sample((16,), _CODES, (3, 1), None, violates="one_per_block"),
    ],
)
