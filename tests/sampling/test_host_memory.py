"""The memory checks under a cgroup limit, on a mock of the cgroup file system."""

import psutil
import pytest

import jaxgibbs as jg
from jaxgibbs import host

FILE_NAMES = {1: ("memory.limit_in_bytes", "memory.usage_in_bytes"), 2: ("memory.max", "memory.current")}


@pytest.mark.parametrize(
    ("version", "membership", "limits", "expected"),
    [
        (2, "0::/jobs/7", {"jobs/7": 10_000}, 10_000),
        (2, "0::/jobs/7", {"jobs/7": "max", "jobs": 8_000}, 8_000),
        (2, "0::/not/mounted", {".": 9_000}, 9_000),
        (1, "5:cpu:/other\n4:memory:/jobs/7\n0::/", {"memory/jobs/7": 7_000, "memory": 2**63 - 4096}, 7_000),
        (2, "0::/", {".": "max"}, None),
    ],
)
def test_the_memory_check_uses_the_lowest_cgroup_limit(tmp_path, monkeypatch, version, membership, limits, expected):
    (tmp_path / "membership").write_text(membership + "\n")
    for name, limit in limits.items():
        directory = tmp_path / name
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, content in zip(FILE_NAMES[version], (limit, 3_000), strict=True):
            (directory / file_name).write_text(f"{content}\n")
        (directory / "memory.stat").write_text(f"{'total_' * (version == 1)}inactive_file 1000\n")
    monkeypatch.setattr(host, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    assert host.get_total_memory() == (expected or psutil.virtual_memory().total)
    if expected:
        assert host.get_draw_memory_limit() == (expected - 2_000) / 2
        with pytest.raises(jg.ModelError, match="The draws would need"):
            host.check_draw_memory("The draws", expected)
