import pytest

from qfleet.system import resources

VERSION_2_FILES = {
    "membership": "0::/pod/job\n",
    "pod/memory.max": "1000",
    "pod/memory.current": "700",
    "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    "pod/cpu.max": "50000 100000",
    "pod/job/memory.max": "max",
}
VERSION_1_FILES = {
    "membership": "2:cpu,cpuacct:/job\n1:memory:/job\n",
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "700",
    "memory/job/memory.stat": "total_active_file 50\ntotal_inactive_file 150\n",
    "cpu/job/cpu.cfs_quota_us": "50000",
    "cpu/job/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [VERSION_2_FILES, VERSION_1_FILES])
def test_get_local_resources_in_cgroup_subtracts_usage_but_not_page_cache(
    tmp_path, monkeypatch, files
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    assert resources.get_local_resources()[:2] == (1, 500)
