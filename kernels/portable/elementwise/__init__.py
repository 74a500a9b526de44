"""The portable kernels of `opsreg.catalogue.elementwise`."""
