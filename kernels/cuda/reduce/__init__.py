"""The CUDA kernels of `opsreg.catalogue.reduce`."""
