"""The messages between the driver and the callbacks, which may be in different processes."""

from typing import Any, NamedTuple

from qfleet.config.flattening import FlatConfig
from qfleet_core.run_plan import EnvCall


class RunStarted(NamedTuple):
    """The first event. It has what an `ActiveRun` shows."""

    location: str
    config: FlatConfig
    env_calls: list[EnvCall]


class HookCall(NamedTuple):
    """The event that calls `Callback.<method_name>(run, argument)`."""

    method_name: str
    argument: Any


class Barrier(NamedTuple):
    """An event that is sent back as a command, once all earlier ones have been handled."""

    number: int


class CallbackFailed(NamedTuple):
    """The command to stop, because a callback raised the exception that `message` describes."""

    message: str


type CallbackEvent = RunStarted | HookCall | Barrier
# A dict is a command of `qfleet.control.commands`.
type CallbackCommand = dict[str, Any] | EnvCall | Barrier | CallbackFailed
