"""The pytest plugin, for `-p opsreg.conformance.plugin` where entry points are switched off."""

from pytest_opsreg import conformance, pytest_configure, pytest_generate_tests

__all__ = ["conformance", "pytest_configure", "pytest_generate_tests"]
