"""The portable kernels of `opsreg.catalogue.quantize`."""
