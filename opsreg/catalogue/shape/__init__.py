"""Ops that make, reshape, cut and join arrays."""
