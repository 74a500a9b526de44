"""Finds the nodes of an ONNX model at which two runtimes diverge."""

from opsreg.conformance.divergence.api import diff
from opsreg.conformance.divergence.results import Diff, Divergence, Skip

__all__ = ["Diff", "Divergence", "Skip", "diff"]
