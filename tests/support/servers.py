"""Real servers on loopback."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support.processes import wait_until

REDIS_PASSWORD = "s3cret-of-the-test"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server(port, *command, **popen_options):
    """Run `command` within this context, once it listens on `port`."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **popen_options)
    try:
        wait_until(lambda: is_listening(port) or process.poll() is not None)
        assert process.poll() is None
        yield process
    finally:
        process.terminate()
        process.wait(60)


@contextmanager
def run_redis_server(port, *options):
    """Run a Redis server that requires `REDIS_PASSWORD`. Yields its URL."""
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with run_server(port, *command, "--requirepass", REDIS_PASSWORD, *options):
        yield f"redis://127.0.0.1:{port}/0"
