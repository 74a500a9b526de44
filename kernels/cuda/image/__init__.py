"""CUDA kernels for the ops of catalogue/image."""
