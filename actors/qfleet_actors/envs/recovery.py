"""What happens when an environment raises an exception or hangs."""

import logging
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qfleet_core.credentials import redact_credentials
from qfleet_core.errors import RunError, UsageError
from qfleet_core.utils.retry import ConsecutiveFailureCounter

logger = logging.getLogger("qfleet")

# The delay doubles with each consecutive failure, so that a remote server has time to restart.
RETRY_BACKOFF_SECONDS = 0.1


class EnvironmentTimeout(BaseException):
    """Raised inside an environment call that has exceeded `actors.timeout`."""


class WorkerFailure(Exception):
    """An environment's worker process died, hung, or could not recover from an exception."""


# What counts as a failure of an environment.
ENV_FAILURES = (Exception, SystemExit, EnvironmentTimeout)


def _log_failure(cause: str) -> None:
    logger.warning("an environment failed, and is being rebuilt:\n%s", cause.strip())


class RecoveryPolicy:
    """Rebuilds a failed environment, with exponential backoff.

    Args:
        send_heartbeat: Called whenever an environment has returned from a call.
        report_failure: Called with the traceback of each failure.

    Attributes:
        last_cause: The traceback of the most recent failure.
    """

    def __init__(
        self,
        send_heartbeat: Callable[[], None] = lambda: None,
        report_failure: Callable[[str], None] = _log_failure,
    ) -> None:
        self.send_heartbeat = send_heartbeat
        self.report_failure = report_failure
        self.last_cause = ""

    def record_cause(self, cause: str) -> None:
        """Report the traceback of a failure, which a worker process may have handled."""
        self.last_cause = cause
        self.report_failure(cause)

    def handle_failure(
        self,
        error: BaseException,
        failure_counter: ConsecutiveFailureCounter,
        rebuild_env: Callable[[], None],
    ) -> None:
        """Call `rebuild_env` until it succeeds.

        Raises:
            RunError: If `failure_counter` reaches its limit. `error` itself is raised if it is a
                `RunError` or a `UsageError`, which a rebuild would not fix.
        """
        while True:
            if isinstance(error, RunError | UsageError):
                raise error
            is_remote = isinstance(error, WorkerFailure)
            cause = str(error) if is_remote else "".join(traceback.format_exception(error))
            failure_counter.record_failure("an environment", redact_credentials(cause))
            self.record_cause(redact_credentials(cause))
            if failure_counter.count > 1:
                time.sleep(RETRY_BACKOFF_SECONDS * 2**failure_counter.count)
            self.send_heartbeat()
            try:
                return rebuild_env()
            except ENV_FAILURES as next_error:
                error = next_error


class FailFastPolicy(RecoveryPolicy):
    """Raises the first failure. It is for checking an environment before training."""

    def handle_failure(
        self,
        error: BaseException,
        failure_counter: ConsecutiveFailureCounter,
        rebuild_env: Callable[[], None],
    ) -> None:
        """Raise `error`."""
        raise error


def close_ignoring_errors(env: Any) -> None:
    """Close `env`. A failure is ignored, so that the remaining environments are closed too."""
    with suppress(*ENV_FAILURES):
        env.close()
