"""Kernels compiled for NVIDIA GPUs with NVRTC."""
