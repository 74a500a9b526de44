"""Strings, classical machine learning and random numbers."""
