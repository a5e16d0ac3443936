"""A control channel in Redis, for other machines. It stores only JSON and raw floats.

A run's keys are `qfleet:{ID}:` followed by `lease`, `description`, `status`, `weights`, `manifest`,
`version` and `orders`. Each new version is also published on `qfleet:{ID}:versions`.
"""

import json
import logging
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from qfleet.storage.run_directory import RunDescription, create_initial_status
from qfleet_core.data.weights import Weights, manifest_from_json, manifest_to_json
from qfleet_core.errors import RunError, UsageError
from qfleet_core.settings import remove_password

logger = logging.getLogger("qfleet")

LEASE_SECONDS = 15
KEY_EXPIRY_SECONDS = 3600
SYNC_INTERVAL_SECONDS = 0.25
SOCKET_TIMEOUT_SECONDS = 2
_WEIGHTS_KEYS = ("version", "weights", "manifest")

# Sets the lease KEYS[1] to the driver ARGV[1] for ARGV[2] milliseconds, unless another one has it.
_RENEW_LEASE_SCRIPT = """
if (redis.call('get', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
return redis.call('set', KEYS[1], ARGV[1], 'px', ARGV[2]) and 1
"""


class RedisChannel:
    """A `ControlChannel` for run `run_id` on the server at `url`.

    The driver's side synchronizes in a thread, so a slow or absent server never delays training.

    Attributes:
        address: `redis://…#ID`, without a password.
    """

    def __init__(self, url: str, run_id: str) -> None:
        self.address = f"{remove_password(url)}#{run_id}"
        self._key_prefix = f"qfleet:{{{run_id}}}:"
        with self._convert_errors():
            self._client: Any = redis.Redis.from_url(
                url,
                password=os.environ.get("QFLEET_REDIS_PASSWORD"),
                socket_timeout=SOCKET_TIMEOUT_SECONDS,
                socket_connect_timeout=SOCKET_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),
            )
        self._description_json = ""
        self._status = create_initial_status()
        self._weights: Weights | None = None
        self._commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._driver_id = uuid.uuid4().hex
        self._has_lost_lease = False

    @contextmanager
    def acquire_lease(self, description: RunDescription) -> Iterator[None]:
        """Become the run's only driver, and keep the server up to date within the context.

        Raises:
            UsageError: If the server is unreachable, or another driver keeps the lease.
        """
        self._description_json = json.dumps(description.to_dict())
        with self._convert_errors():
            # The lease of a driver that was killed must expire first.
            deadline = time.monotonic() + LEASE_SECONDS + 1
            while not self._renew_lease(LEASE_SECONDS):
                if time.monotonic() > deadline:
                    raise UsageError(f"another qfleet is driving {self.address}")
                time.sleep(SYNC_INTERVAL_SECONDS)
            self._client.delete(*map(self._get_key, ("orders", *_WEIGHTS_KEYS)))
            self._synchronize()
        is_closing = threading.Event()
        thread = threading.Thread(target=self._run_sync_loop, args=(is_closing,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_closing.set()
            thread.join()
            with suppress(redis.RedisError):
                self._synchronize()
                self._renew_lease(0.001)  # Release it.

    def publish_status(self, status: dict[str, Any], weights: Weights | None = None) -> None:
        """Set what the next synchronization writes."""
        self._status = status
        self._weights = weights or self._weights

    def pop_commands(self) -> list[Any]:
        """Return the commands fetched so far. Raises `RunError` if the lease was lost."""
        if self._has_lost_lease:
            raise RunError(f"another qfleet has taken over {self.address}")
        return [self._commands.get() for _ in range(self._commands.qsize())]

    def read_description(self) -> RunDescription:
        """Return the run's config and spaces. Raises `UsageError` if there is no such run."""
        (text,) = self._read_keys("description")
        if not text:
            raise UsageError(
                f"there is no run {self.address}; its keys expire an hour after it ends"
            )
        return RunDescription.from_dict(json.loads(text))

    def read_status(self) -> dict[str, Any]:
        """Return the latest status. A running one without a lease becomes `killed`."""
        text, lease = self._read_keys("status", "lease")
        status = json.loads(text) if text else create_initial_status()
        if status["status"] != "running":
            return status | {"components": []}
        return status if lease else status | {"status": "killed", "components": []}

    def read_weights(self, newer_than: int = -1) -> Weights | None:
        """Fetch the latest weights, if their version is above `newer_than`."""
        if int(self._read_keys("version")[0] or -1) <= newer_than:
            return None
        version, values, manifest = self._read_keys(*_WEIGHTS_KEYS)
        if not values:
            return None
        entries = manifest_from_json(json.loads(manifest or "[]"))
        return Weights(int(version), np.frombuffer(values, "<f4"), entries)

    def send_command(self, command: dict[str, Any]) -> None:
        """Append `command` to the run's list."""
        key = self._get_key("orders")
        with self._convert_errors():
            transaction = self._client.pipeline()
            transaction.rpush(key, json.dumps(command))
            transaction.expire(key, KEY_EXPIRY_SECONDS)
            transaction.execute()

    def _get_key(self, name: str) -> str:
        return self._key_prefix + name

    def _read_keys(self, *names: str) -> list[Any]:
        with self._convert_errors():
            return self._client.mget([self._get_key(name) for name in names])

    def _renew_lease(self, seconds: float) -> bool:
        arguments = (self._get_key("lease"), self._driver_id, int(seconds * 1000))
        return bool(self._client.eval(_RENEW_LEASE_SCRIPT, 1, *arguments))

    def _run_sync_loop(self, is_closing: threading.Event) -> None:
        was_reachable = True
        while not is_closing.wait(SYNC_INTERVAL_SECONDS):
            try:
                self._synchronize()
                was_reachable = True
            except redis.RedisError as error:
                if was_reachable:
                    logger.warning("training continues without Redis until it is back: %s", error)
                was_reachable = False

    def _synchronize(self) -> None:
        """Fetch commands, and write all that the server lacks, even if it restarted empty."""
        if not self._renew_lease(LEASE_SECONDS):
            self._has_lost_lease = True
            return
        transaction = self._client.pipeline()
        transaction.lrange(self._get_key("orders"), 0, -1)
        transaction.delete(self._get_key("orders"))
        values: dict[str, Any] = {
            "status": json.dumps(self._status),
            "description": self._description_json,
        }
        weights = self._weights
        if weights and int(self._client.get(self._get_key("version")) or -1) != weights.version:
            values["version"] = weights.version
            values["weights"] = weights.values.astype("<f4").tobytes()
            values["manifest"] = json.dumps(manifest_to_json(weights.manifest))
            transaction.publish(self._get_key("versions"), weights.version)
        transaction.mset({self._get_key(name): value for name, value in values.items()})
        for name in ("status", "description", *_WEIGHTS_KEYS):
            transaction.expire(self._get_key(name), KEY_EXPIRY_SECONDS)
        for text in transaction.execute()[0]:
            with suppress(ValueError):
                self._commands.put(json.loads(text))

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, ValueError, TypeError) as error:
            # The message of a parsing error may contain the password.
            reason = str(error) if isinstance(error, redis.RedisError) else "the URL is malformed"
            raise UsageError(f"Redis at {self.address} cannot be used: {reason}") from None


def open_redis_channel(address: str) -> RedisChannel:
    """Return the channel of the existing run at `redis://HOST:PORT/DB#ID`."""
    url, _, run_id = address.rpartition("#")
    if not url or not re.fullmatch(r"\w+", run_id):
        raise UsageError("a run in Redis is named redis://HOST:PORT/DB#ID, as `train` prints it")
    channel = RedisChannel(url, run_id)
    channel.read_description()
    return channel
