"""The portable kernels of `opsreg.catalogue.index`."""
