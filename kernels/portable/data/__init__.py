"""The portable kernels of `opsreg.catalogue.data`."""
