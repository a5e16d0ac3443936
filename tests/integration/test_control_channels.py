"""The `ControlChannel` contract, for a run directory and for Redis."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from qfleet import UsageError
from qfleet.config.flattening import flatten_config
from qfleet.control import redis_channel
from qfleet.control.channel import open_channel
from qfleet.control.file_channel import FileChannel
from qfleet.storage.run_directory import RunDescription, get_run_directory
from qfleet_core.data.weights import ManifestEntry, Weights
from tests.support.components import create_plan
from tests.support.processes import wait_until
from tests.support.servers import REDIS_PASSWORD, find_free_port, run_redis_server

RUNNING_STATUS = {
    "status": "running",
    "env_steps": 5,
    "updates": 1,
    "components": [{"role": "actor"}],
}
MANIFEST = (ManifestEntry("head.bias", (2,)),)


@contextmanager
def open_file_channels(parent_directory, plan, run_id):
    directory = get_run_directory(parent_directory / run_id)
    with directory.backend.acquire_lock():
        for name in directory.list_stale_files():
            directory.backend.remove_file(name)
        directory.initialize_run(plan.config, plan.spec, run_id)
        yield FileChannel(directory), open_channel(directory.location)


@contextmanager
def open_redis_channels(url, plan, run_id):
    channel = redis_channel.RedisChannel(url, run_id)
    with channel.acquire_lease(RunDescription(flatten_config(plan.config), plan.spec)):
        yield channel, open_channel(channel.address)


@pytest.fixture(params=["file", pytest.param("redis", marks=pytest.mark.needs("redis-server"))])
def open_run(request, tmp_path, monkeypatch):
    """A context manager that takes a run's id, and yields its driver's channel and a client's."""
    plan = create_plan()
    if request.param == "file":
        yield partial(open_file_channels, tmp_path, plan)
        return
    monkeypatch.setenv("QFLEET_REDIS_PASSWORD", REDIS_PASSWORD)
    monkeypatch.setattr(redis_channel, "LEASE_SECONDS", 2)
    with run_redis_server(find_free_port()) as url:
        yield partial(open_redis_channels, url, plan)


def test_channel_after_publish_gives_client_status_and_newest_weights(open_run):
    with open_run("a") as (driver, client):
        description = client.read_description()
        assert description.config["env.id"] == "CartPole-v1"
        assert description.spec == create_plan().spec
        assert client.read_weights() is None
        for version in (3, 7):
            weights = Weights(version, np.float32([version, 0.5]), MANIFEST)
            driver.publish_status(RUNNING_STATUS, weights)
        wait_until(lambda: client.read_weights(newer_than=3))
        wait_until(lambda: client.read_status() == RUNNING_STATUS)
        assert client.read_weights().values.tolist() == [7, 0.5]
        assert client.read_weights().manifest == MANIFEST
        assert client.read_weights(newer_than=7) is None


def test_channel_after_driver_ends_without_final_status_reports_killed(open_run):
    with open_run("a") as (driver, client):
        driver.publish_status(RUNNING_STATUS)
    wait_until(lambda: client.read_status()["status"] == "killed")
    status = client.read_status()
    assert status["env_steps"] == 5
    assert status["components"] == []


def test_channel_with_two_runs_delivers_commands_once_in_order_to_their_run(open_run):
    with open_run("a") as (driver, client), open_run("b") as (other_driver, _):
        client.send_command({"set": 1})
        client.send_command({"stop": True})
        received = []
        while len(received) < 2:
            received += wait_until(driver.pop_commands)
        assert received == [{"set": 1}, {"stop": True}]
        assert driver.pop_commands() == []
        assert other_driver.pop_commands() == []


def test_channel_with_command_sent_before_driver_starts_discards_it(open_run):
    with open_run("a") as (_, client):
        pass
    client.send_command({"stop": True})
    with open_run("a") as (driver, client):
        client.send_command({"new": True})
        assert wait_until(driver.pop_commands) == [{"new": True}]


def test_channel_with_active_driver_refuses_second_driver(open_run):
    with open_run("a"), pytest.raises(UsageError, match="another qfleet"), open_run("a"):
        pass
