"""Any op as a PyTorch operator, with autograd and `torch.compile`."""

from opsreg.torch.operators import function

__all__ = ["function"]
