"""The portable kernels of `opsreg.catalogue.image`."""
