"""The built-in declarations: a folder an area, a module a family.

A family is imported when one of its ops is first looked up. `names.txt` says which that is.
"""

import pkgutil
from pathlib import Path

from opsreg.core.registry import declare_on_demand

AREA_OF = {
    family.name: area.name
    for area in pkgutil.iter_modules(__path__)
    if area.ispkg
    for family in pkgutil.iter_modules([str(Path(__path__[0], area.name))])
}
"""By family. Its portable kernels lie in the folder of the same name."""

_index = (pkgutil.get_data(__name__, "names.txt") or b"").decode()
declare_on_demand(
    {family: f"{__name__}.{area}.{family}" for family, area in AREA_OF.items()},
    (line.split() for line in _index.splitlines()),
)
