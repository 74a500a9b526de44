"""Seeded test data for the families of elementwise ops."""

import numpy as np

FLOATS = ["float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan]


def random_shape(rng, ranks=(0, 4)):
    sizes = rng.choice([0, 1, 2, 3, 5], rng.integers(*ranks), p=[0.04, 0.24, 0.24, 0.24, 0.24])
    return tuple(sizes.tolist())


def broadcastable_shapes(rng, count):
    """Shapes that each lack some leading axes of one shape, and have 1 for some others."""
    whole = random_shape(rng)
    tails = [whole[rng.integers(len(whole) + 1) :] for _ in range(count)]
    return [tuple(size if rng.random() < 0.7 else 1 for size in tail) for tail in tails]


def random_array(rng, shape, dtype):
    """Floats of moderate size, or integers from the dtype's whole range."""
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.normal(0, 3, shape)).astype(dtype)


def awkward_integers(dtype):
    """Both ends of the dtype's range, and numbers near 0."""
    limits = np.iinfo(dtype)
    ends = [limits.min, limits.min + 1, limits.max // 3, limits.max - 1, limits.max]
    return np.array(sorted({*ends, *(n for n in range(-3, 8) if n >= limits.min)}), dtype)


def wrapped(numbers, dtype):
    """Nested lists of Python's exact integers, reduced to their low bits."""
    return (np.array(numbers, object) % 2**64).astype(np.uint64).astype(dtype)


def assert_identical(actual, expected):
    """The same dtype, shape and numbers, down to the sign of each zero."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    is_zero = np.asarray(expected) == 0
    np.testing.assert_array_equal(np.signbit(actual)[is_zero], np.signbit(expected)[is_zero])
