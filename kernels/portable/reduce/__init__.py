"""The portable kernels of `opsreg.catalogue.reduce`."""
