"""Kernels written once against `xp`, which is NumPy or CuPy."""
