"""Finds where two runs of an ONNX model, or two models, part ways."""

from opsreg.conformance.divergence.api import diff
from opsreg.conformance.divergence.results import Diff, Divergence, Drift, Skip

__all__ = ["Diff", "Divergence", "Drift", "Skip", "diff"]
