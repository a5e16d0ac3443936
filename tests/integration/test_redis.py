"""Runs that publish to a Redis server on loopback."""

import json
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
import redis

import qfleet
from qfleet.config.flattening import flatten_config
from qfleet.control.channel import open_channel
from qfleet.control.redis_channel import RedisChannel
from qfleet.storage.run_directory import RunDescription
from qfleet_core.data.weights import ManifestEntry, Weights
from tests.support.components import create_plan
from tests.support.fault_injection import ENDLESS_RUN
from tests.support.processes import start_training, wait_until
from tests.support.runs import STORED_DIRECTORY, read_json, run_cli, run_training
from tests.support.saved_state import read_files
from tests.support.servers import REDIS_PASSWORD, find_free_port, run_redis_server

pytestmark = pytest.mark.needs("redis-server")


@pytest.fixture(autouse=True)
def set_password_variable(monkeypatch):
    monkeypatch.setenv("QFLEET_REDIS_PASSWORD", REDIS_PASSWORD)


@pytest.fixture
def url():
    with run_redis_server(find_free_port()) as url:
        yield url


@pytest.fixture
def client(url):
    with redis.Redis.from_url(url, password=REDIS_PASSWORD) as client:
        yield client


def test_redis_channel_as_driver_writes_literal_keys_and_announces_version(url, client):
    plan = create_plan()
    subscription = client.pubsub(ignore_subscribe_messages=True)
    subscription.subscribe("qfleet:{run1}:versions")
    channel = RedisChannel(url, "run1")
    weights = Weights(7, np.float32([1, -2]), (ManifestEntry("head.bias", (2,)),))
    channel.publish_status({"status": "running"}, weights)

    with channel.acquire_lease(RunDescription(flatten_config(plan.config), plan.spec)):
        stored = {key.decode(): client.get(key) for key in client.scan_iter()}

    assert stored.keys() == {
        "qfleet:{run1}:lease",
        "qfleet:{run1}:description",
        "qfleet:{run1}:status",
        "qfleet:{run1}:version",
        "qfleet:{run1}:weights",
        "qfleet:{run1}:manifest",
    }
    assert json.loads(stored["qfleet:{run1}:status"]) == {"status": "running"}
    assert stored["qfleet:{run1}:version"] == b"7"
    assert stored["qfleet:{run1}:weights"] == bytes.fromhex("0000803f 000000c0")
    assert json.loads(stored["qfleet:{run1}:manifest"]) == [{"name": "head.bias", "shape": [2]}]
    description = json.loads(stored["qfleet:{run1}:description"])
    assert description.keys() == {"config", "spaces"}
    assert description["config"]["algorithm.name"] == "apex"
    stored_spaces = read_json(STORED_DIRECTORY / "format-1-replay/run.json")["spaces"]
    stored_spaces["actions"]["joint"] = False
    assert description["spaces"] == stored_spaces | {"mask_leaf": None, "preprocessing": 2}
    assert wait_until(subscription.get_message)["data"] == b"7"


def test_redis_channel_as_client_appends_commands_to_orders_list(url, client):
    RedisChannel(url, "run1").send_command({"stop": True})
    assert client.lrange("qfleet:{run1}:orders", 0, -1) == [b'{"stop": true}']


def test_redis_channel_without_manifest_key_reads_weights_with_empty_manifest(url, client):
    client.set("qfleet:{run1}:version", 7)
    client.set("qfleet:{run1}:weights", bytes.fromhex("0000803f 000000c0"))
    weights = RedisChannel(url, "run1").read_weights()
    assert weights.version == 7
    assert weights.values.tolist() == [1, -2]
    assert weights.manifest == ()


def test_train_while_redis_restarts_continues_and_never_writes_password(tmp_path):
    directory = tmp_path / "run"
    port = find_free_port()
    url_with_password = f"redis://:{REDIS_PASSWORD}@127.0.0.1:{port}/0"
    arguments = ["cartpole/apex", *ENDLESS_RUN, "runner=local", f"redis.url={url_with_password}"]
    with ExitStack() as stack:
        with run_redis_server(port) as url:
            run = stack.enter_context(start_training(directory, *arguments))
            wait_until(lambda: run.read_status()["updates"])
            address = f"{url}#{read_json(directory / 'run.json')['id']}"
            wait_until(open_channel(address).read_weights)
            policy = qfleet.follow_policy(address)

        min_updates = run.read_status()["updates"] + 1000
        wait_until(lambda: run.read_status()["updates"] > min_updates)

        with run_redis_server(port):
            wait_until(lambda: policy.act([0, 0, 0, 0]) in (0, 1) and policy.version > min_updates)
            assert json.loads(run_cli("status", address, "--json").stdout)["updates"] > min_updates
            assert run_cli("stop", address).returncode == 0
            assert run.process.wait(60) == 0
            client = redis.Redis.from_url(url_with_password)
            keys = list(client.scan_iter())
            assert len(keys) == 5  # All but the lease and the commands.
            for key in keys:
                assert 0 <= client.ttl(key) <= 3600
                assert REDIS_PASSWORD.encode() not in client.get(key)

    output = run.log_path.read_text()
    assert "without Redis" in output
    assert REDIS_PASSWORD not in output
    for content in read_files(directory).values():
        assert REDIS_PASSWORD.encode() not in content


def test_train_with_wrong_password_or_address_is_refused_without_showing_password(
    tmp_path, url, monkeypatch
):
    monkeypatch.setenv("QFLEET_REDIS_PASSWORD", "guess")
    messages_by_url = {
        url: "Redis at .* cannot be used: .*(?i:password)",
        f"redis://:guess@127.0.0.1:{find_free_port()}": "Redis at .* Connection refused",
        "http://:guess@127.0.0.1": "redis.url is invalid",
    }
    for wrong_url, message in messages_by_url.items():
        with pytest.raises(qfleet.UsageError, match=message) as error:
            run_training(tmp_path, redis__url=wrong_url)
        assert "guess" not in str(error.value)


@pytest.mark.needs("openssl")
def test_train_with_tls_url_publishes_final_status(tmp_path):
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    port = find_free_port()
    options = ["--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
    options += ["--tls-key-file", key, "--tls-cert-file", certificate]

    with run_redis_server(port, *options):
        url = f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
        run = run_training(tmp_path / "run", steps=1000, redis__url=url)
        status = open_channel(f"{url}#{read_json(run.path / 'run.json')['id']}").read_status()

    assert status["status"] == "finished"
    assert status["updates"] == run.updates
