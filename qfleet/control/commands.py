"""The commands to a running run: `{"stop": true}` and `{"set": {KEY: VALUE}}`."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

from qfleet.config.flattening import FlatConfig, list_fields
from qfleet.config.loader import build_config
from qfleet.control.channel import ControlChannel, open_channel
from qfleet_core.errors import RunError, UsageError
from qfleet_core.setting_rules import Mutability

STOP_COMMAND = {"stop": True}
COMMAND_TIMEOUT_SECONDS = 180
POLL_INTERVAL_SECONDS = 0.1


def validate_changes(flat_config: FlatConfig, changes: Any) -> FlatConfig:
    """Return `changes` with each value converted to its setting's type.

    Args:
        flat_config: The run's config.
        changes: New values by dotted key, as received.

    Raises:
        UsageError: If a setting cannot change during this run, or a value is invalid.
    """
    config = build_config(flat_config)
    all_keys = list_fields(type(config.algorithm))
    live_keys = [key for key in all_keys if config.get_mutability(key) is Mutability.LIVE]
    if not isinstance(changes, dict) or not changes or not changes.keys() <= set(live_keys):
        raise UsageError(f"during a run, only {', '.join(sorted(live_keys))} can be set")
    changed_config = build_config(flat_config | changes)
    for key, value in changes.items():
        if reason := changed_config.get_unused_reason(key):
            raise UsageError(f"{key} would be ignored, because {reason}")
        if value is None and key != "replay.ratio":  # Elsewhere, None asks for a default.
            raise UsageError(f"{key} needs a number")
    return {key: changed_config.get_value(key) for key in changes}


def change_settings(run: str | os.PathLike, changes: FlatConfig) -> None:
    """Send `changes` to a running run, and wait until it has applied them."""
    channel = _open_running_channel(run)
    changes = validate_changes(channel.read_description().config, changes)
    channel.send_command({"set": changes})
    expected = json.loads(json.dumps(changes))  # As the status shows them: a tuple is a list.

    def is_applied(status: dict[str, Any]) -> bool:
        return bool(expected.items() <= status.get("changes", {}).items())

    status = _wait_for_status(channel, is_applied)
    if not is_applied(status):
        raise RunError(f"the run ended, as {status['status']}, before it applied the change")


def stop_run(run: str | os.PathLike) -> dict[str, Any]:
    """Stop a running run. Return its final status, once it has saved, or raise `RunError`."""
    channel = _open_running_channel(run)
    channel.send_command(STOP_COMMAND)
    status = _wait_for_status(channel, lambda status: False)
    if status["status"] in ("failed", "killed"):
        raise RunError(f"the run ended as {status['status']}, and may not have saved its last work")
    return status


def _open_running_channel(run: str | os.PathLike) -> ControlChannel:
    channel = open_channel(run)
    status = channel.read_status()["status"]
    if status != "running":
        raise UsageError(f"the run is not running: its status is {status}")
    return channel


def _wait_for_status(
    channel: ControlChannel, condition: Callable[[dict[str, Any]], bool]
) -> dict[str, Any]:
    """Return the first status that meets `condition`, or that shows that the run has ended."""
    deadline = time.monotonic() + COMMAND_TIMEOUT_SECONDS
    while (status := channel.read_status())["status"] == "running" and not condition(status):
        if time.monotonic() > deadline:
            raise RunError(
                f"the command was sent, but not executed within {COMMAND_TIMEOUT_SECONDS} seconds"
            )
        time.sleep(POLL_INTERVAL_SECONDS)
    return status
