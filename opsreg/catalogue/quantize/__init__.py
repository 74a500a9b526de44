"""Quantized numbers and their products."""
