"""Turns SIGINT and SIGTERM into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Within this context, call `handler` on SIGINT and SIGTERM. Only the main thread can."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, lambda number, _: handler(number))
                stack.callback(signal.signal, number, previous_handler or signal.SIG_DFL)
        yield


class StoppedBySignal(KeyboardInterrupt):
    """The signal `signal_number` stopped the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[Any, ...]:
        return StoppedBySignal, (self.signal_number,)


class StopRequest:
    """Records whether the run should stop. As a context manager, it handles the signals.

    A second SIGINT raises `StoppedBySignal` at once, without waiting for the run to be saved.

    Attributes:
        signal_number: The signal that was received, or 0.
        is_commanded: Whether `qfleet stop` was received.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self.is_commanded = False
        self._handlers = ExitStack()

    @property
    def is_requested(self) -> bool:
        """Whether a signal or `qfleet stop` was received."""
        return self.is_commanded or bool(self.signal_number)

    def __enter__(self) -> Self:
        self._handlers.enter_context(handle_stop_signals(self._handle_signal))
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._handlers.close()

    def _handle_signal(self, number: int) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise StoppedBySignal(number)
        self.signal_number = number
