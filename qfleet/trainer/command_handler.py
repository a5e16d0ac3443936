"""Executes the commands of `qfleet set`, `qfleet stop` and callbacks, for the driver."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qfleet.callbacks.messages import CallbackFailed
from qfleet.config.flattening import flatten_config
from qfleet.control.commands import STOP_COMMAND, validate_changes
from qfleet.metrics.reporter import WarningLog
from qfleet.runners.base import Runner
from qfleet.system.signals import StopRequest
from qfleet_core.credentials import redact_credentials
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import EnvCall

logger = logging.getLogger("qfleet")


@dataclass(frozen=True)
class CommandHandler:
    """Applies commands to one run.

    Attributes:
        runner: Takes changed settings, and calls of the training environments.
        warning_log: Takes a callback's failure.
        stop_request: Is set by a stop command, and by a callback's failure.
    """

    runner: Runner
    warning_log: WarningLog
    stop_request: StopRequest

    def execute_commands(self, commands: Sequence[Any]) -> None:
        """Execute `commands` in order. An invalid one is logged and ignored."""
        for command in commands:
            if isinstance(command, EnvCall):
                self.runner.call_envs(command)
            elif isinstance(command, CallbackFailed):
                self.warning_log.add_warning(redact_credentials(command.message))
                self.stop_request.is_commanded = True
            elif command == STOP_COMMAND:
                self.stop_request.is_commanded = True
            else:
                self._apply_changes(command.get("set") if isinstance(command, dict) else None)

    def _apply_changes(self, requested_changes: Any) -> None:
        plan = self.runner.plan
        try:
            changes = validate_changes(flatten_config(plan.config), requested_changes)
        except UsageError as error:
            logger.warning("ignoring a command: %s", error)
            return
        logger.info("set %s", ", ".join(f"{key}={value}" for key, value in changes.items()))
        if "actors.count" in changes:
            plan.is_elastic = False
        self.runner.apply_changes(changes)
