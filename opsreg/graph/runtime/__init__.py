"""Runs graphs: binds kernels, plans their launches and places their values."""
