"""The CUDA kernels of `opsreg.catalogue.data`."""
