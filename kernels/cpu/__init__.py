"""Kernels compiled for the CPU with LLVM."""
