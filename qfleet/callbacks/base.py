"""`qfleet.Callback`, and the handle through which one controls a run."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from qfleet.callbacks.messages import CallbackCommand, RunStarted
from qfleet.config.flattening import flatten_mapping
from qfleet.control.commands import STOP_COMMAND, validate_changes
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import EnvCall


class ActiveRun:
    """The run that a callback observes. Its methods return at once, and the run acts soon after.

    Attributes:
        path: The run directory or URL.
        config: The settings by dotted key, as `config.yaml` has them, with any `set_config`.
        env_calls: Every `call_envs` so far as (method name, arguments), including those before a
            resume.
    """

    def __init__(self, start: RunStarted, send_command: Callable[[CallbackCommand], None]) -> None:
        self.path, self.config, self.env_calls = start
        self._send_command = send_command

    def __fspath__(self) -> str:
        return self.path

    def stop(self) -> None:
        """Save and stop, as `qfleet stop` does."""
        self._send_command(STOP_COMMAND)

    def set_config(self, changes: Mapping[str, Any]) -> None:
        """Change settings by dotted key, as `qfleet set` does.

        Raises:
            UsageError: If a setting cannot change during a run, or a value is invalid.
        """
        validated = validate_changes(self.config, flatten_mapping(changes, "the changes"))
        self.config = self.config | validated
        self._send_command({"set": validated})

    def call_envs(self, method_name: str, *args: Any) -> None:
        """Call a method of every training environment, before its actor's next segment.

        An environment that is created later, as after a failure or a resume, gets all calls in
        order before its first reset. Evaluation environments get none.

        Args:
            method_name: A method of the environment or of one of its wrappers.
            *args: JSON values, since checkpoints store them. A tuple or an array becomes a list.

        Raises:
            UsageError: If an argument is not a JSON value.
        """

        def convert_array(value: Any) -> Any:
            if not hasattr(value, "tolist"):
                raise UsageError(
                    f"call_envs({method_name!r}) takes JSON values and arrays, and got a "
                    f"{type(value).__name__}"
                )
            return value.tolist()

        call = EnvCall(method_name, json.loads(json.dumps(args, default=convert_array)))
        self.env_calls.append(call)
        self._send_command(call)


class Callback:
    """Override any of these methods, and give an instance to `qfleet.train`.

    They run one at a time, in order, on a thread of the process that called `train`. Training
    continues meanwhile, except during `on_start`. If one raises, the run saves and stops, and
    `train` raises that exception.
    """

    def on_start(self, run: ActiveRun) -> None:
        """Run before the first step of a new or resumed run."""

    def on_metrics(self, run: ActiveRun, metrics: dict[str, Any]) -> None:
        """Take a line of `metrics.jsonl`."""

    def on_evaluation(self, run: ActiveRun, evaluation: dict[str, Any]) -> None:
        """Take a line of `metrics.jsonl` that has an `eval_return`, after `on_metrics` has."""

    def on_checkpoint(self, run: ActiveRun, path: str) -> None:
        """Take the path or URL of a checkpoint. Only `checkpoint.keep` of them are kept."""

    def on_end(self, run: ActiveRun, summary: dict[str, Any]) -> None:
        """Take the content of `summary.json`, however the run ended."""
