"""Interrupts a hung environment in the local runner, which has no process to replace."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from qfleet.system.signals import StopRequest
from qfleet_actors.envs.recovery import EnvironmentTimeout
from qfleet_core.errors import Interrupted, RunError

WATCHDOG_SIGNAL = signal.SIGRTMIN + 3
# The watchdog counts ticks instead of reading a clock, so a suspended process does not time out.
TICK_SECONDS = 0.1
STOP_GRACE_SECONDS = 1.5


class Watchdog:
    """Raises an exception in the main thread, by signal, when a monitored call takes too long.

    Args:
        timeout_seconds: The time without a heartbeat after which an environment counts as hung.
        stop_request: Once it is requested, a call has `STOP_GRACE_SECONDS` to return.
    """

    def __init__(self, timeout_seconds: float, stop_request: StopRequest) -> None:
        self._timeout_seconds = timeout_seconds
        self._stop_request = stop_request
        self._heartbeat_age = 0.0
        self._seconds_since_stop = 0.0
        self._is_calling_envs = False
        self._is_interruptible = False
        self._is_closed = threading.Event()

    def send_heartbeat(self) -> None:
        """Record that an environment has returned from a call."""
        self._heartbeat_age = 0.0

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Enable the watchdog. It has no effect outside the main thread, which gets all signals."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handler = signal.signal(WATCHDOG_SIGNAL, self._handle_signal)
        thread = threading.Thread(target=self._run_timer)
        thread.start()
        try:
            yield
        finally:
            self._is_closed.set()
            thread.join()
            signal.signal(WATCHDOG_SIGNAL, previous_handler or signal.SIG_DFL)

    @contextmanager
    def monitor_call(self, *, calls_envs: bool, is_interruptible: bool = True) -> Iterator[None]:
        """Monitor the code in this context.

        Args:
            calls_envs: Raise `EnvironmentTimeout` in it if heartbeats stop.
            is_interruptible: Raise `Interrupted` in it if it delays a requested stop.
        """
        self._heartbeat_age = 0.0
        self._is_calling_envs = calls_envs
        self._is_interruptible = is_interruptible
        try:
            yield
        except EnvironmentTimeout as error:  # Only a constructor has no recovery around it.
            raise RunError(f"an environment hung while it was created: {error}") from None
        finally:
            self._is_calling_envs = False
            self._is_interruptible = False

    @property
    def _is_hung(self) -> bool:
        return self._is_calling_envs and self._heartbeat_age > self._timeout_seconds

    @property
    def _is_delaying_stop(self) -> bool:
        return self._is_interruptible and self._seconds_since_stop > STOP_GRACE_SECONDS

    def _run_timer(self) -> None:
        while not self._is_closed.wait(TICK_SECONDS):
            self._heartbeat_age += TICK_SECONDS
            if self._stop_request.is_requested:
                self._seconds_since_stop += TICK_SECONDS
            if self._is_hung or self._is_delaying_stop:
                signal.pthread_kill(threading.main_thread().ident or 0, WATCHDOG_SIGNAL)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_delaying_stop:
            self._is_interruptible = False
            raise Interrupted
        if self._is_hung:
            self.send_heartbeat()
            if not _is_in_debugger():
                raise EnvironmentTimeout(
                    f"no response in {self._timeout_seconds:g} seconds (actors.timeout)"
                )


def _is_in_debugger() -> bool:
    return type(getattr(sys.gettrace(), "__self__", None)).__name__ == "Pdb"
