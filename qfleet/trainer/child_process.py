"""Runs training in a child process, because starting Ray changes a process for good.

The child sends its log messages, metrics and callback events to the caller, which forwards signals
and the callbacks' commands to it.
"""

import logging
import logging.handlers
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, cast

import cloudpickle

from qfleet.callbacks.dispatcher import CallbackDispatcher
from qfleet.callbacks.link import CallbackLink
from qfleet.callbacks.messages import Barrier, CallbackCommand, HookCall, RunStarted
from qfleet.metrics.sink import MetricsRecord, MetricsSink
from qfleet.system.process_setup import claim_process
from qfleet.system.signals import StoppedBySignal, handle_stop_signals
from qfleet_core.errors import RunError, UsageError, format_error, format_user_error

# It takes the caller's `sys.path` first, because qfleet itself may be found only there.
_CHILD_PROGRAM = """
import sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
sys.path[:] = connection.recv()
from qfleet.trainer.child_process import serve_request
serve_request(connection)
"""


def run_in_child_process(
    function: Callable[[MetricsSink, CallbackLink | None], Any],
    console: MetricsSink,
    dispatcher: CallbackDispatcher,
) -> Any:
    """Call `function` in a new process, connected to `console` and `dispatcher`. Return its result.

    Raises:
        UsageError: If `function` cannot be pickled. Any error of `function` is raised too.
        RunError: If the process dies.
    """
    try:
        request = cloudpickle.dumps((function, dispatcher.has_callbacks))
    except Exception as error:
        raise UsageError(
            f"runner=ray must pickle the env.* settings, and cannot. {format_error(error)}"
        ) from None
    connection, child_connection = Pipe()
    with child_connection:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_PROGRAM, str(child_connection.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_connection.fileno()],
            process_group=0,  # Otherwise it would get a terminal's Ctrl-C twice.
        )
    forwarded_signals = []

    def forward_signal(number: int) -> None:
        forwarded_signals.append(number)
        process.send_signal(number)

    def send_command(command: CallbackCommand) -> None:
        with suppress(OSError):  # The run may have ended.
            connection.send(command)

    dispatcher.send_command = send_command
    allow_child_death = suppress(EOFError, ConnectionError)
    with handle_stop_signals(forward_signal), process, connection, allow_child_death:
        connection.send(sys.path)
        connection.send_bytes(request)
        return _receive_result(connection, console, dispatcher)
    if forwarded_signals:
        raise StoppedBySignal(forwarded_signals[-1])
    raise RunError(f"the driver's process ended with status {process.returncode}")


def _receive_result(
    connection: Connection, console: MetricsSink, dispatcher: CallbackDispatcher
) -> Any:
    logger = logging.getLogger("qfleet")
    while True:
        match connection.recv():
            case logging.LogRecord() as log_record:
                if logger.isEnabledFor(log_record.levelno):
                    logger.handle(log_record)
            case MetricsRecord() as record:
                console.write_record(record)
            case RunStarted() | HookCall() | Barrier() as event:
                dispatcher.events.put(event)
            case BaseException() as error:
                raise error
            case result:
                return result


class _Forwarder:
    """A `MetricsSink` and a queue for log records, which sends both over `connection`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def put_nowait(self, message: Any) -> None:
        """Send `message` to the caller."""
        content = cloudpickle.dumps(message)
        with self._lock:
            self._connection.send_bytes(content)

    def write_record(self, record: MetricsRecord) -> None:
        """Send `record` to the caller."""
        self.put_nowait(record)


def serve_request(connection: Connection) -> None:
    """In the child process: call the function that arrives on `connection`."""
    os.set_inheritable(connection.fileno(), False)
    claim_process()
    request = connection.recv_bytes()
    forwarder = _Forwarder(connection)
    logger = logging.getLogger("qfleet")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.handlers.QueueHandler(cast(Any, forwarder)))
    has_finished = threading.Event()
    link = CallbackLink(forwarder.put_nowait)
    arguments = (connection, link, has_finished)
    threading.Thread(target=_receive_commands, args=arguments, daemon=True).start()
    result: Any
    try:
        function, has_callbacks = cloudpickle.loads(request)
        result = function(forwarder, link if has_callbacks else None)
    except (UsageError, RunError, KeyboardInterrupt) as error:
        result = error
    except Exception as error:  # Its class may be impossible to unpickle.
        logger.debug("the driver failed", exc_info=error)
        result = RunError(format_user_error(error))
    has_finished.set()
    forwarder.put_nowait(result)


def _receive_commands(
    connection: Connection, link: CallbackLink, has_finished: threading.Event
) -> None:
    """Queue the callbacks' commands. If the caller dies, end this process too."""
    with suppress(EOFError, OSError):
        while True:
            link.commands.put(connection.recv())
    if not has_finished.is_set():
        os.kill(os.getpid(), signal.SIGKILL)
