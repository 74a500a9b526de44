"""The CUDA kernels of `opsreg.catalogue.shape`."""
