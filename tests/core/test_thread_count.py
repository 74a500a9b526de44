"""The number of threads that a process starts with."""

import os

import pytest

from opsreg.core.threads import default_count
from tests.helpers import run_python


@pytest.fixture(autouse=True)
def many_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for name in ("OPSREG_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("own", "omp", "expected"),
    [("3", "5", 3), ("", " 5,2", 5), ("", "all", 64), ("", "0", 64), ("9999", "", 1024)],
)
def test_the_variables_come_first(own, omp, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("OPSREG_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert default_count(tmp_path) == expected


def test_a_bad_value_of_our_own_variable_warns(monkeypatch, tmp_path):
    monkeypatch.setenv("OPSREG_NUM_THREADS", "-1")
    with pytest.warns(UserWarning, match="OPSREG_NUM_THREADS"):
        assert default_count(tmp_path) == 64


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "5000 100000"}, 1),
        (
            "5:cpuset:/x\n4:cpu,cpuacct:/host/name",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_counts(groups, files, expected, tmp_path):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**texts, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert default_count(tmp_path) == expected


def test_a_new_process_follows_the_variable():
    assert run_python("import opsreg; print(opsreg.get_num_threads())", OPSREG_NUM_THREADS=7) == "7"
