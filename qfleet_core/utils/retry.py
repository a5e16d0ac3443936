"""The limit on retries of a component that keeps failing."""

from qfleet_core.errors import RunError

MAX_CONSECUTIVE_FAILURES = 5


class ConsecutiveFailureCounter:
    """Counts the failures of one component since it last made progress."""

    def __init__(self) -> None:
        self.count = 0
        self._first_cause = ""

    def record_failure(self, component_name: str, cause: str) -> None:
        """Count one failure.

        Args:
            component_name: The subject of the error message, such as "actor 3".
            cause: A traceback or a description of the failure.

        Raises:
            RunError: If the count reaches `MAX_CONSECUTIVE_FAILURES`. The message shows the first
                cause, because later failures often follow from it.
        """
        if self.count == 0:
            self._first_cause = cause
        self.count += 1
        if self.count >= MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"{component_name} failed {self.count} times without making progress. "
                f"The first failure:\n{self._first_cause.strip()}"
            ) from None

    def reset(self) -> None:
        """Set the count to zero, after the component has made progress."""
        self.count = 0
