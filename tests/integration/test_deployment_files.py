"""The files under `deploy/`."""

import json
import re
import subprocess

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from tests.support.runs import ROOT, read_json

DEPLOY_DIRECTORY = ROOT / "deploy"


@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts_test.yml"])
@pytest.mark.needs("promtool")
def test_promtool_on_deployed_config_and_alert_tests_succeeds(arguments):
    command = ["promtool", *arguments.split()]
    directory = DEPLOY_DIRECTORY / "prometheus"
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_compose_file_for_every_service_publishes_on_loopback_and_holds_no_secret():
    services = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())["services"]
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        for name, value in service.get("environment", {}).items():
            assert value.startswith("${") or not re.search("TOKEN|PASSWORD", name)


def test_rayjob_file_for_its_cluster_requires_token():
    _, job = yaml.safe_load_all((DEPLOY_DIRECTORY / "rayjob.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def list_unknown_keys(written, parsed, path=""):
    if isinstance(written, list):
        pairs = zip(written, parsed, strict=True)
        return [key for item, other in pairs for key in list_unknown_keys(item, other, path)]
    if not isinstance(written, dict):
        return [] if written == parsed else [path]
    return [
        key
        for name, value in written.items()
        for key in list_unknown_keys(value, (parsed or {}).get(name), f"{path}.{name}")
    ]


def test_dashboard_through_grafana_sdk_keeps_every_key():
    register_default_plugins()
    written = read_json(DEPLOY_DIRECTORY / "grafana/qfleet.json")
    written["panels"][1]["noSuchKey"] = 1  # The check must find it.
    parsed = json.loads(JSONEncoder().encode(Dashboard.from_json(written)))
    assert list_unknown_keys(written, parsed) == [".panels.noSuchKey"]
