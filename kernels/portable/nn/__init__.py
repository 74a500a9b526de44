"""The portable kernels of `opsreg.catalogue.nn`."""
