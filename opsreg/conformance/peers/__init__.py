"""Other libraries' versions of the ops, as implementations to check."""

from opsreg.conformance.peers.pytorch import TorchVersion, torch_implementations

__all__ = ["TorchVersion", "torch_implementations"]
