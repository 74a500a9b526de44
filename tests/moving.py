"""Seeded random cases for the ops that move, pick and reduce elements."""

from types import SimpleNamespace

import numpy as np

from opsreg import TensorSpec
from tests.onnx.support import assert_matches_onnxruntime

ROUNDS = 12
"""Cases for each comparison. Raise it for a longer search."""

NOT_NUMPY = SimpleNamespace(**vars(np))
"""NumPy under another identity, which sends a portable kernel down its path for CuPy."""


class Draw:
    """The random choices for one case."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def choice(self, *options):
        return options[self.between(0, len(options) - 1)]

    def shape(self, min_rank=1, max_rank=4, least=0):
        sizes = [least, 1, 2, 2, 3, 3, 4, 5]
        return [self.choice(*sizes) for _ in range(self.between(min_rank, max_rank))]

    def axis(self, rank, negative=True):
        return self.between(-rank if negative else 0, rank - 1)

    def axes(self, rank, negative=True):
        chosen = self.rng.permutation(rank)[: self.between(1, rank)].tolist()
        return [axis - rank * self.between(0, negative) for axis in chosen]

    def indices(self, size, shape, negative=True):
        return self.rng.integers(-size if negative else 0, size, shape)

    def array(self, shape, *dtypes, spread=50):
        """Small whole numbers or quarters, so that sums are exact and there are ties."""
        dtype = np.dtype(self.choice(*dtypes or ("float32", "float64", "int32", "int64")))
        numbers = np.asarray(self.rng.integers(-spread, spread + 1, shape))
        if dtype.hasobject:
            return numbers.astype(str).astype(object)
        return np.asarray(numbers / 4 if dtype.kind == "f" else numbers).astype(dtype)

    def anything(self, shape):
        return self.array(shape, "float32", "float16", "int64", "uint8", "bool", object)

    def compare(self, op_type, *inputs, **options):
        """Against ONNX Runtime, with a random few of the inputs as constants."""
        constants = [i for i in range(1, len(inputs)) if self.between(0, 1)]
        given = {name: value for name, value in options.items() if value is not None}
        try:
            assert_matches_onnxruntime(op_type, *inputs, constants=constants, **given)
        except Exception as error:
            error.add_note(f"{op_type} {given} on {inputs!r}")
            raise


def draws():
    return map(Draw, range(ROUNDS))


def ints(values):
    return np.array(values, np.int64)


def floats(*shape):
    return TensorSpec(shape, "float32")


def known(values):
    """The spec of a host input whose contents are known."""
    return TensorSpec(np.shape(values), "int64", value=ints(values))
