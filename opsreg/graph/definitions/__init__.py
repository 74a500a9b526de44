"""Traces definitions into graphs, and gets their shape rules and kernels from those."""
