"""Creates a run's callbacks, and calls them on a thread of their own."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from qfleet.callbacks.base import ActiveRun, Callback
from qfleet.callbacks.messages import (
    Barrier,
    CallbackCommand,
    CallbackEvent,
    CallbackFailed,
    RunStarted,
)
from qfleet_core.errors import UsageError, format_error, format_user_error
from qfleet_core.utils.imports import import_object


def create_callbacks(entries: Sequence[Any]) -> list[Callback]:
    """Return the callback of each of `entries`: an instance, or an entry of the `callbacks` key.

    Raises:
        UsageError: If an entry cannot be imported or constructed, or is not a `Callback`.
    """
    callbacks = []
    for entry in entries:
        callback = entry
        if isinstance(entry, str | dict):
            kwargs_by_path: dict[str, Any] = entry if isinstance(entry, dict) else {entry: {}}
            ((path, kwargs),) = kwargs_by_path.items()
            factory = import_object(path)
            try:
                callback = factory(**kwargs)
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(f"cannot create {path}. {format_user_error(error)}") from error
        if not isinstance(callback, Callback):
            raise UsageError(f"a callback must be an instance of qfleet.Callback, not {callback!r}")
        callbacks.append(callback)
    return callbacks


class CallbackDispatcher:
    """Passes events to `callbacks`. One that has raised gets no more.

    Attributes:
        events: The driver's events, which wait for the thread. None ends it.
        send_command: Takes the commands for the driver. It must be set before the first event.
    """

    send_command: Callable[[CallbackCommand], None]

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.events: SimpleQueue[CallbackEvent | None] = SimpleQueue()
        self._callbacks = list(callbacks)
        self._first_error: BaseException | None = None

    @property
    def has_callbacks(self) -> bool:
        """Whether any callback still takes events."""
        return bool(self._callbacks)

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Dispatch events. On exit, finish them, and raise the first exception of a callback."""
        if not self.has_callbacks:  # A second thread can make `profile_environment` run twice.
            yield
            return
        thread = threading.Thread(target=self._dispatch_events, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.events.put(None)
            thread.join()
        if self._first_error:
            raise self._first_error

    def _dispatch_events(self) -> None:
        while (event := self.events.get()) is not None:
            if isinstance(event, Barrier):
                self.send_command(event)
            elif isinstance(event, RunStarted):
                self._run = ActiveRun(event, self.send_command)
                self._call_hooks("on_start")
            else:
                self._call_hooks(*event)

    def _call_hooks(self, method_name: str, *arguments: Any) -> None:
        for callback in list(self._callbacks):
            try:
                getattr(callback, method_name)(self._run, *copy.deepcopy(arguments))
            except BaseException as error:  # `SystemExit` would silently end this thread.
                self._callbacks = [other for other in self._callbacks if other is not callback]
                self._first_error = self._first_error or error
                hook_name = f"{type(callback).__name__}.{method_name}"
                self.send_command(CallbackFailed(f"{hook_name} raised {format_error(error)}"))
