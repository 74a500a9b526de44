"""Builds shared libraries with g++, and keeps them in the user's cache folder."""

import hashlib
import subprocess
import tempfile
from pathlib import Path

import platformdirs

FOLDER = platformdirs.user_cache_path("opsreg-emulation")
# -O0 builds more slowly, since it keeps the hundreds of unused functions in NVIDIA's headers.
COMMAND = ["g++", "-std=c++17", "-Og", "-w", "-fPIC", "-pipe", "-fno-gnu-unique"]


def _built(path, language, arguments, source):
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            code, draft = Path(scratch, "code"), Path(scratch, "draft")
            code.write_text(source)
            command = [*COMMAND, f"-x{language}", code, *arguments, "-o", draft]
            result = subprocess.run(command, text=True, capture_output=True, check=False)
            if result.returncode:
                errors = [line for line in result.stderr.splitlines() if "error" in line]
                raise RuntimeError("g++ failed:\n" + "\n".join(errors[:10]))
            draft.replace(path)
    return path


def _name(source, flags):
    return hashlib.sha256(repr((COMMAND, source, flags)).encode()).hexdigest()[:24]


def library(source, flags):
    # The C and C++ libraries are in the process already, and linking them takes a third of a build.
    arguments = [*flags, "-shared", "-nostdlib", "-lgcc"]
    return str(_built(FOLDER / f"{_name(source, flags)}.so", "c++", arguments, source))


def precompiled_header(source, flags):
    """The flags that include `source` without compiling it again."""
    header = FOLDER / f"{_name(source, flags)}.h"
    _built(header.with_suffix(".h.gch"), "c++-header", flags, source)
    return [*flags, "-include", str(header)]
