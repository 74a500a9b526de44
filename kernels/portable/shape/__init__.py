"""The portable kernels of `opsreg.catalogue.shape`."""
