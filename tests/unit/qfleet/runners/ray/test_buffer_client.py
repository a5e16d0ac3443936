"""The buffer client, with futures in place of Ray's object references."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import ray

from qfleet.runners.ray.buffer_client import BufferClient
from qfleet.runners.ray.messages import BufferDirectory
from tests.support.fake_ray import FakeClock


class FakeServer:
    def __init__(self):
        self.calls = []
        self.received_arguments = []
        self.insert = SimpleNamespace(remote=self.submit_call)
        self.sample = self.insert

    def submit_call(self, *arguments):
        self.received_arguments.append(arguments)
        self.calls.append(Future())
        return self.calls[-1]


@pytest.fixture(autouse=True)
def replace_object_store(monkeypatch):
    def wait_for_first(calls, timeout):
        return [call for call in calls if call.done()][:1], []

    monkeypatch.setattr(ray, "wait", wait_for_first)
    monkeypatch.setattr(ray, "get", Future.result)


def create_client(*servers, clock=None):
    client = BufferClient(clock or FakeClock())
    client.update_directory(BufferDirectory(1, servers))
    return client


def test_try_insert_with_busy_or_missing_servers_keeps_one_call_at_each():
    first = FakeServer()
    last = FakeServer()
    client = create_client(first, None, last)
    assert [client.try_insert(message, 1) for message in "abc"] == [2, 0, None]
    first.calls[0].set_result(None)
    assert client.try_insert("d", 5) == 0
    assert first.received_arguments == [("b",), ("d",)]
    assert last.received_arguments == [("a",)]


def test_buffer_client_without_servers_sends_and_receives_nothing():
    client = BufferClient()
    assert client.try_insert("message", 3) is None
    assert client.list_idle_indices() == []
    assert client.wait_for_result(0) is None


def test_wait_for_result_with_several_completed_calls_returns_oldest_first():
    servers = [FakeServer(), FakeServer()]
    client = create_client(*servers)
    for index in (0, 1):
        client.request_sample(index, [f"priorities {index}"], 0.5)
    assert client.wait_for_result(0) is None
    servers[1].calls[0].set_result("b")
    servers[0].calls[0].set_result("a")
    assert client.wait_for_result(0) == "a"
    assert client.list_idle_indices() == [0]
    client.request_sample(0, [], 0.5)
    servers[0].calls[1].set_result("c")
    assert [client.wait_for_result(0), client.wait_for_result(0)] == ["b", "c"]
    assert servers[1].received_arguments == [(["priorities 1"], 0.5, None)]


def test_buffer_client_after_server_dies_skips_it_until_retry_delay():
    clock = FakeClock()
    server = FakeServer()
    client = create_client(server, clock=clock)
    client.request_sample(0, [], 0)
    server.calls[0].set_exception(ray.exceptions.RayActorError())
    assert client.wait_for_result(0) is None
    clock.sleep(0.4)
    assert client.list_idle_indices() == []
    clock.sleep(0.2)
    assert client.list_idle_indices() == [0]


def test_wait_for_result_when_server_method_raises_propagates_error():
    server = FakeServer()
    client = create_client(server)
    client.request_sample(0, [], 0)
    error = ray.exceptions.RayTaskError("sample", "ValueError: bad priority", ValueError())
    server.calls[0].set_exception(error)
    with pytest.raises(ray.exceptions.RayTaskError, match="bad priority"):
        client.wait_for_result(0)


def test_update_directory_with_replaced_servers_forgets_only_their_calls_and_delays():
    servers = [FakeServer() for _ in range(3)]
    client = create_client(*servers)
    for index in range(3):
        client.request_sample(index, [], 0)
    servers[2].calls[0].set_exception(ray.exceptions.RayActorError())
    client.wait_for_result(0)
    client.update_directory(BufferDirectory(2, (servers[0], FakeServer(), FakeServer())))
    assert client.list_idle_indices() == [1, 2]
