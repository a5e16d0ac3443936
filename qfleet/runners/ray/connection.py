"""Connects to the user's Ray cluster, or starts a private Ray that stays on loopback.

Ray reads some variables when it is imported, so this module imports it only after setting them.
"""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from qfleet.system.resources import Resources
from qfleet_core.errors import UsageError

DEFAULT_HEAD_PORT = 6379
DEFAULT_CLIENT_PORT = 10001
CONNECT_TIMEOUT_SECONDS = 10
MIN_OBJECT_STORE_BYTES = 500_000_000  # It holds only the messages that are in flight.

# One token for the whole process, because Ray keeps the first one that it reads.
_AUTH_TOKEN = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


@contextmanager
def connect_to_cluster() -> Iterator[Resources | None]:
    """Connect to the user's cluster, and yield its resources. Without one, yield None.

    Raises:
        UsageError: If the cluster at `RAY_ADDRESS` cannot be reached.
    """
    if not _has_user_cluster():
        yield None
        return
    with _connect_to_user_cluster():
        from qfleet.runners.ray.backend import RayCluster

        yield RayCluster(is_private=False).get_planning_resources()


@contextmanager
def connect_to_ray(cpu_count: int, object_store_bytes: int = 0) -> Iterator[bool]:
    """Connect to the user's cluster or else start a private Ray. Yield whether it is private.

    Args:
        cpu_count: The CPUs that a private Ray declares. It may exceed the machine's cores.
        object_store_bytes: The least size of a private Ray's object store.
    """
    if _has_user_cluster():
        with _connect_to_user_cluster():
            yield False
    else:
        with _start_private_ray(cpu_count, object_store_bytes):
            yield True


def prepare_private_environment(home_directory: Path) -> dict[str, str]:
    """Return the variables with which Ray listens only on loopback and contacts no other host.

    Args:
        home_directory: An empty directory, which becomes the `HOME` of Ray's processes.
    """
    # Only this file keeps Ray from asking cloud metadata services where it runs.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home_directory),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        # Otherwise Ray's agents overwrite the variable that `kill_children_on_exit` finds them by.
        "SPT_NOENV": "1",
    }


def is_connected() -> bool:
    """Return whether this process has called `ray.init`."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _has_user_cluster() -> bool:
    return is_connected() or bool(os.environ.get("RAY_ADDRESS"))


@contextmanager
def _connect_to_user_cluster() -> Iterator[None]:
    """Connect to `RAY_ADDRESS`. An existing connection is used instead, and stays open."""
    with ExitStack() as stack:
        if not is_connected():
            _initialize_ray(stack, address=resolve_cluster_address(os.environ["RAY_ADDRESS"]))
        yield


def resolve_cluster_address(address: str) -> str:
    """Return what `ray.init` needs for `address`, which may be the HTTP one that `ray job` uses.

    Raises:
        UsageError: If nothing listens there. `ray.init` would retry for many minutes.
    """
    if address in ("auto", "local"):
        return address
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        port = url.port or (DEFAULT_CLIENT_PORT if url.scheme == "ray" else DEFAULT_HEAD_PORT)
        if url.scheme in ("http", "https"):  # Ray's HTTP API does not tell the head's port.
            port = DEFAULT_HEAD_PORT
        socket.create_connection((url.hostname, port), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot reach Ray at RAY_ADDRESS={address}: {error}. Give the head's HOST:PORT, or "
            f"its HTTP address if that port is {DEFAULT_HEAD_PORT}."
        ) from None
    return f"{url.hostname}:{port}" if url.scheme in ("http", "https") else address


@contextmanager
def _start_private_ray(cpu_count: int, object_store_bytes: int) -> Iterator[None]:
    with ExitStack() as stack:
        home_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qfleet-")))
        # The token must stay set after `ray.init`, because every later call sends it.
        stack.enter_context(_set_variables({"RAY_AUTH_TOKEN": _AUTH_TOKEN}))
        with _set_variables(prepare_private_environment(home_directory)):
            from qfleet.runners.ray import compat

            stack.enter_context(compat.restrict_to_loopback())
            with compat.skip_unused_services():
                _initialize_ray(
                    stack,
                    address="local",
                    include_dashboard=False,
                    num_cpus=cpu_count,
                    resources={"TPU": 0},  # Otherwise Ray would probe for TPUs.
                    object_store_memory=max(MIN_OBJECT_STORE_BYTES, object_store_bytes),
                )
        yield


def _initialize_ray(stack: ExitStack, **options: Any) -> None:
    """Call `ray.init` with `options`, and register its shutdown with `stack`."""
    # `ray.init` installs a SIGTERM handler of its own, which exits without saving.
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    import ray

    stack.callback(ray.shutdown)
    try:
        ray.init(logging_level=logging.ERROR, **options)
    except ConnectionError as error:
        raise UsageError(f"cannot reach Ray: {error}") from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)


@contextmanager
def _set_variables(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
