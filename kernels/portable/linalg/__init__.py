"""The portable kernels of `opsreg.catalogue.linalg`."""
