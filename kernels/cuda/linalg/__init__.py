"""Tuned kernels for the ops of catalogue/linalg."""
