"""The pool's connection to one worker."""

import pickle
import select
import signal
import socket
from contextlib import suppress
from typing import Any

import cloudpickle

from qfleet_actors.envs.pool.fork_server import ForkServer
from qfleet_actors.envs.pool.protocol import EMPTY_MESSAGE, ReplyKind
from qfleet_actors.envs.recovery import RecoveryPolicy, WorkerFailure

# Timeouts count these intervals instead of reading a clock, so a suspended run does not time out.
POLL_INTERVAL_MILLISECONDS = 100


class WorkerClient:
    """Starts a worker on `server`. It has at most one pending request.

    Attributes:
        process_id: That of the worker, and of its process group.
        is_busy: Whether a reply is pending.
    """

    def __init__(self, server: ForkServer, recovery_policy: RecoveryPolicy) -> None:
        self.process_id, self._connection = server.start_worker()
        self.is_busy = False
        self._server = server
        self._recovery_policy = recovery_policy
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self._exit_code: int | None = None

    def send_request(self, *request: Any) -> None:
        """Send a method's name and arguments or, without any, the request to step."""
        self.is_busy = True
        with suppress(OSError):  # `receive_result` reports that the worker has died.
            self._connection.send_bytes(cloudpickle.dumps(request) if request else EMPTY_MESSAGE)

    def receive_result(self, timeout_seconds: float) -> Any:
        """Wait for the result of the pending request.

        Raises:
            WorkerFailure: If the worker dies, fails, or sends nothing for `timeout_seconds`.
        """
        while True:
            if not (message := self._receive_message(timeout_seconds)):
                self.is_busy = False
                return None
            kind, content = pickle.loads(message)
            self.is_busy = kind in (ReplyKind.HEARTBEAT, ReplyKind.ENV_FAILURE)
            if kind is ReplyKind.RESULT:
                return content
            if kind is ReplyKind.ERROR:
                raise WorkerFailure(content) if isinstance(content, str) else content
            if kind is ReplyKind.ENV_FAILURE:
                self._recovery_policy.record_cause(content)
            self._recovery_policy.send_heartbeat()

    def request_exit(self) -> None:
        """Ask the worker to close its environments and exit."""
        with suppress(OSError), socket.fromfd(self._connection.fileno(), 0, 0) as duplicate:
            duplicate.shutdown(socket.SHUT_WR)
            duplicate.setblocking(True)

    def disconnect(self, timeout_seconds: float) -> None:
        """Close the connection, once the worker has closed its end or the timeout has passed."""
        if not (self.is_busy or self._connection.closed):
            self._poller.poll(1000 * timeout_seconds)
        self._connection.close()

    def kill(self) -> int:
        """Kill the worker and the processes that it started, and return its exit code."""
        if self._exit_code is None:
            self._exit_code = self._server.kill_worker(self.process_id)
            self._connection.close()
        return self._exit_code

    def _receive_message(self, timeout_seconds: float) -> bytes:
        waited_seconds = 0.0
        while not (self._connection.closed or self._poller.poll(POLL_INTERVAL_MILLISECONDS)):
            self._recovery_policy.send_heartbeat()
            waited_seconds += POLL_INTERVAL_MILLISECONDS / 1000
            if waited_seconds > timeout_seconds:
                self.kill()
                raise WorkerFailure(f"no response in {timeout_seconds:g} seconds (actors.timeout)")
        try:
            return self._connection.recv_bytes()
        except EOFError, OSError:
            code = self.kill()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerFailure(f"its worker process died ({cause})") from None
