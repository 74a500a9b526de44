"""A user's file is written whole or not at all."""

import os
import stat

import pytest

from opsreg.core.files import atomic_write
from tests.helpers import refused


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
def test_links_and_permissions_survive(tmp_path):
    path, link = tmp_path / "weights", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink() and path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
@pytest.mark.parametrize("name", ["pipe", ".", "missing/file"])
def test_what_cannot_be_a_regular_file_is_refused(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with refused("cannot write"), atomic_write(tmp_path / name):
        pass
    assert (tmp_path / "pipe").is_fifo()
