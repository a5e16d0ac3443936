"""A worker's calls to the buffer servers."""

import time
from collections.abc import Callable

import ray
from ray.exceptions import RayError

from qfleet.runners.ray.messages import ActorHandle, BufferDirectory, ObjectRef
from qfleet.runners.ray.transport import fetch_object, is_call_complete, is_process_failure
from qfleet_core.data.messages import CachePosition, ExperienceMessage, PriorityUpdate, Sample

# The time for which a server is skipped after a call to it has failed.
RETRY_DELAY_SECONDS = 0.5


class BufferClient:
    """Keeps at most one pending call at each server, so that no queue of calls can grow.

    Attributes:
        directory: The servers that it calls.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.directory = BufferDirectory()
        self._clock = clock
        self._pending_calls: dict[int, ObjectRef] = {}  # By server index, oldest first.
        self._retry_times: dict[int, float] = {}

    def update_directory(self, directory: BufferDirectory) -> None:
        """Use `directory` from now on, and forget the calls to servers that were replaced."""
        server_pairs = zip(self.directory.servers, directory.servers, strict=False)
        for index, (old_server, new_server) in enumerate(server_pairs):
            if old_server != new_server:
                self._pending_calls.pop(index, None)
                self._retry_times.pop(index, None)
        self.directory = directory

    def try_insert(self, message: ExperienceMessage, first_index: int) -> int | None:
        """Send `message` to a server that has accepted this client's previous message.

        Args:
            message: The experience to insert.
            first_index: The server to try first, modulo the number of servers.

        Returns:
            The index of the server, or None if all are busy or unavailable.
        """
        servers = self.directory.servers
        for offset in range(len(servers)):
            index = (first_index + offset) % len(servers)
            if index in self._pending_calls and is_call_complete(self._pending_calls[index]):
                self._pop_result(index)
            if self._is_idle(index):
                self._pending_calls[index] = self._get_server(index).insert.remote(message)
                return index
        return None

    def list_idle_indices(self) -> list[int]:
        """Return the indices of the available servers at which no call is pending."""
        return [index for index in range(len(self.directory.servers)) if self._is_idle(index)]

    def request_sample(
        self,
        index: int,
        priority_updates: list[PriorityUpdate],
        progress: float,
        cache_position: CachePosition | None = None,
    ) -> None:
        """Ask the idle server `index` for a sample, and send it `priority_updates`."""
        server = self._get_server(index)
        self._pending_calls[index] = server.sample.remote(
            priority_updates, progress, cache_position
        )

    def wait_for_result(self, timeout_seconds: float) -> Sample | None:
        """Wait until a call completes. The oldest is preferred, so that no server is starved.

        Returns:
            The sample, or None after an insert, a timeout or the failure of a server.
        """
        indices = {call: index for index, call in self._pending_calls.items()}
        if not indices:
            time.sleep(timeout_seconds)
            return None
        completed, _ = ray.wait(list(indices), timeout=timeout_seconds)
        return self._pop_result(indices[completed[0]]) if completed else None

    def _get_server(self, index: int) -> ActorHandle:
        return self.directory.servers[index]

    def _is_idle(self, index: int) -> bool:
        if self.directory.servers[index] is None or index in self._pending_calls:
            return False
        return index not in self._retry_times or self._retry_times[index] < self._clock()

    def _pop_result(self, index: int) -> Sample | None:
        try:
            return fetch_object(self._pending_calls.pop(index))
        except RayError as error:
            if not is_process_failure(error):
                raise
            self._retry_times[index] = self._clock() + RETRY_DELAY_SECONDS
            return None
