"""Seeded random arguments, as the plain Python values that ONNX's attributes need."""

import numpy as np


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.one_of(0, 1)

    def maybe(self, value):
        return self.one_of(value, None)

    def integers(self, low, high, count=None):
        """From low to high, both included."""
        return self.rng.integers(low, high + 1, count).tolist()

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def uniform(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)
