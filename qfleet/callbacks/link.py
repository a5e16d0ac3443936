"""The driver's end of the connection to the callbacks."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from qfleet.callbacks.messages import Barrier, CallbackCommand, CallbackEvent, HookCall
from qfleet.metrics.sink import MetricsRecord

POLL_INTERVAL_SECONDS = 0.05


class CallbackLink:
    """Sends events with `send_event`, which must not block. It is also a `MetricsSink`.

    Attributes:
        commands: Receives the callbacks' commands, from any thread.
    """

    def __init__(self, send_event: Callable[[CallbackEvent], None]) -> None:
        self.send_event = send_event
        self.commands: SimpleQueue[CallbackCommand] = SimpleQueue()
        self._received: list[CallbackCommand] = []
        self._barrier_numbers = itertools.count()

    def write_record(self, record: MetricsRecord) -> None:
        """Send the record's lines of `metrics.jsonl`."""
        for line in record.log_lines:
            self.send_event(HookCall("on_metrics", line))
            if "eval_return" in line:
                self.send_event(HookCall("on_evaluation", line))

    def wait_until_idle(self, timeout_seconds: float, is_cancelled: Callable[[], bool]) -> None:
        """Wait until the callbacks have handled every event so far, or until `is_cancelled()`."""
        barrier = Barrier(next(self._barrier_numbers))
        self.send_event(barrier)
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline and not is_cancelled():
            with suppress(Empty):
                self._received.append(self.commands.get(timeout=POLL_INTERVAL_SECONDS))
                if self._received[-1] == barrier:
                    return

    def pop_commands(self) -> list[CallbackCommand]:
        """Return the commands that have arrived since the last call."""
        while not self.commands.empty():
            self._received.append(self.commands.get())
        commands, self._received = self._received, []
        return [command for command in commands if not isinstance(command, Barrier)]
