"""The cases of connecting that start no Ray."""

import socket
import subprocess
import sys

import pytest

from qfleet import UsageError
from qfleet.runners.ray import connection
from qfleet.runners.ray.connection import prepare_private_environment


def test_connect_to_cluster_without_cluster_yields_none_and_imports_no_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    program = """
import sys
from qfleet.runners.ray.connection import connect_to_cluster
with connect_to_cluster() as resources:
    print(resources, "ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "None False\n"


def test_prepare_private_environment_as_read_by_ray_disables_all_outside_contact(tmp_path):
    program = """
import os
from ray._common.usage import usage_lib
from ray._private import ray_constants
assert not ray_constants.ENABLE_RAY_CLUSTER
assert not usage_lib.usage_stats_enabled()
assert usage_lib._usage_stats_report_url().startswith("http://127.0.0.1:")
# Ray asks cloud metadata services unless this file exists.
assert os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))
"""
    variables = prepare_private_environment(tmp_path)
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("template", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "http://127.0.0.1:1"])
def test_resolve_cluster_address_needs_a_listening_head(monkeypatch, template):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        monkeypatch.setattr(connection, "DEFAULT_HEAD_PORT", port)
        address = template.format(port)
        expected = f"127.0.0.1:{port}" if "http" in template else address
        assert connection.resolve_cluster_address(address) == expected
    with pytest.raises(UsageError, match=f"cannot reach Ray at RAY_ADDRESS={address}"):
        connection.resolve_cluster_address(address)


def test_connect_to_cluster_with_empty_address_finds_none(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "")
    with connection.connect_to_cluster() as resources:
        assert resources is None
