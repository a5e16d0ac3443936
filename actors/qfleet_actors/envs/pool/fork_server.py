"""Starts workers by forking a process that has imported only NumPy and Gymnasium.

A fork starts in milliseconds and shares those libraries' memory. The server imports no code of the
user's, which may open connections or start threads. `multiprocessing`'s fork server is not used,
because there is only one for the whole process, and it imports the caller's `__main__` again.
"""

import gc
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

# A request is the id of a worker to kill, or this with a new worker's socket.
_START_REQUEST = 0
_NUMBER = struct.Struct("i")
# After the pool has gone, workers have this long to close their environments.
EXIT_GRACE_SECONDS = 1.0
EXIT_POLL_SECONDS = 0.002
_SERVER_CODE = """
import json, sys
sys.path, sys.argv, descriptors = json.loads(sys.argv[1])
from qfleet_actors.envs.pool.worker import main
main(*descriptors)
"""


class ForkServer:
    """A handle on a new server. Its workers inherit `memory_descriptor`."""

    def __init__(self, memory_descriptor: int) -> None:
        self._socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            descriptors = [server_socket.fileno(), memory_descriptor]
            state = json.dumps([sys.path, sys.argv, descriptors], default=os.fspath)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVER_CODE, state],
                env={"OMP_NUM_THREADS": "1"} | os.environ,
                pass_fds=descriptors,
                start_new_session=True,  # A terminal's signals are for the driver alone.
            )

    def start_worker(self) -> tuple[int, Connection]:
        """Return the process id of a new worker, and the connection to it."""
        own_socket, worker_socket = socket.socketpair()
        with own_socket, worker_socket:
            process_id = self._send_request(_START_REQUEST, [worker_socket.fileno()])
            own_socket.setblocking(True)  # The caller may have set a default timeout.
            return process_id, Connection(own_socket.detach())

    def kill_worker(self, process_id: int) -> int:
        """Kill a worker's process group. Return its exit code, which is negative for a signal."""
        return self._send_request(process_id, [])

    def close(self) -> None:
        """End the server, which kills all its workers."""
        self._socket.close()
        self._process.wait()

    def _send_request(self, number: int, descriptors: list[int]) -> int:
        socket.send_fds(self._socket, [_NUMBER.pack(number)], descriptors)
        if not (reply := self._socket.recv(_NUMBER.size)):
            raise ConnectionError("the process that starts environment workers has ended")
        return _NUMBER.unpack(reply)[0]


def serve_forks(descriptor: int) -> Connection | None:
    """Run the server. Return None when the pool has gone or, in a fork, its connection."""
    gc.freeze()  # A collection in a fork would copy the pages of all objects.
    # A job scheduler signals every process, and the driver must still be able to save.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    # A worker is reaped only when it is killed, so that its id cannot be reused before that.
    process_ids: set[int] = set()
    with socket.socket(fileno=descriptor) as server_socket, suppress(ConnectionError):
        server_socket.setblocking(True)
        while (request := socket.recv_fds(server_socket, _NUMBER.size, 1))[0]:
            (number,) = _NUMBER.unpack(request[0])
            if number != _START_REQUEST:
                process_ids.remove(number)
                reply = _kill_process_group(number)
            elif reply := os.fork():
                os.close(request[1][0])
                process_ids.add(reply)
                os.setpgid(reply, 0)
            else:
                os.set_inheritable(request[1][0], False)
                os.set_blocking(request[1][0], True)
                return Connection(request[1][0])
            server_socket.send(_NUMBER.pack(reply))
    deadline = time.monotonic() + EXIT_GRACE_SECONDS
    for process_id in process_ids:
        while time.monotonic() < deadline and not _has_exited(process_id):
            time.sleep(EXIT_POLL_SECONDS)
        _kill_process_group(process_id)
    return None


def _has_exited(process_id: int) -> bool:
    return bool(os.waitid(os.P_PID, process_id, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def _kill_process_group(process_id: int) -> int:
    with suppress(ProcessLookupError):
        os.killpg(process_id, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
