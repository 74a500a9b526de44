"""The built-in declarations: a folder an area, a module a family. Importing it declares them."""

import importlib
import pkgutil

AREA_OF: dict[str, str] = {}
"""By family. Its portable kernels lie in the folder of the same name."""

for _area in (each.name for each in pkgutil.iter_modules(__path__) if each.ispkg):
    for _family in pkgutil.iter_modules(importlib.import_module(f"{__name__}.{_area}").__path__):
        importlib.import_module(f"{__name__}.{_area}.{_family.name}")
        AREA_OF[_family.name] = _area
