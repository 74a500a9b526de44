"""Declarations and their parts. Nothing here runs an op."""
