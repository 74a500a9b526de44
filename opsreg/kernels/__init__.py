"""The kernels, whose source is the top-level folder `kernels/`."""

from pathlib import Path

# A wheel puts the kernels beside this file. In a checkout they are two levels up.
if not (Path(__file__).parent / "cpu").is_dir():
    __path__ = [str(Path(__file__).parents[2] / "kernels")]
