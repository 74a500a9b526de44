"""Decoding, resizing and sampling images, and detection."""
