"""The interface between the driver and a runner."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from qfleet.config.defaults import derive_segment_length
from qfleet.config.flattening import FlatConfig
from qfleet.runners.messages import RunnerEvent, WorkerStatus
from qfleet.storage.checkpoints import TrainingState
from qfleet.storage.replay_checkpoints import ReplayCheckpointer, ShardCaller
from qfleet.system.signals import StopRequest
from qfleet_core.credentials import redact_credentials
from qfleet_core.data.evaluation import Evaluation
from qfleet_core.data.weights import Weights
from qfleet_core.run_plan import EnvCall, RunPlan

logger = logging.getLogger("qfleet")

MAX_LOGGED_TRACEBACKS = 20


class RestartLog:
    """Counts and logs the replacements of workers and environments, starting from `count`."""

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self._logged_summaries: set[str] = set()

    def record_restart(self, component_name: str, cause: str) -> None:
        """Count one replacement. A `cause` is logged in full once, and then by its last line."""
        self.count += 1
        cause = redact_credentials(cause)
        summary = cause.strip().rpartition("\n")[2]
        is_new = summary not in self._logged_summaries
        shows_traceback = is_new and len(self._logged_summaries) < MAX_LOGGED_TRACEBACKS
        if shows_traceback:
            self._logged_summaries.add(summary)
        message = cause.strip() if shows_traceback else summary
        logger.warning("replacing %s: %s", component_name, message)


class IntervalTimer:
    """Expires once every `interval_seconds`, as measured by `clock`."""

    def __init__(
        self, interval_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._interval_seconds = interval_seconds
        self._clock = clock
        self._start_time = clock()

    def reset(self) -> None:
        """Start a new interval now."""
        self._start_time = self._clock()

    def reset_if_expired(self) -> bool:
        """Return whether the interval has passed. If so, start the next one."""
        if self._clock() - self._start_time < self._interval_seconds:
            return False
        self.reset()
        return True


class Runner(ABC):
    """Runs the actors, buffers, learners and evaluator of one run.

    The driver calls `start`, then `advance` in a loop, then `stop_training` and `close`.

    Args:
        plan: The run's plan.
        initial_state: The state to resume or warm-start from.
        replay_checkpointer: Restores the saved replay into each new shard.

    Attributes:
        restart_log: Counts the replaced workers and environments.
        changes: The settings that were changed during the run, by dotted key.
    """

    def __init__(
        self,
        plan: RunPlan,
        initial_state: TrainingState | None,
        replay_checkpointer: ReplayCheckpointer | None = None,
    ) -> None:
        self.plan = plan
        self.initial_state = initial_state
        self.replay_checkpointer = replay_checkpointer
        self.restart_log = RestartLog(plan.start.restarts)
        self.changes: FlatConfig = {}

    @property
    @abstractmethod
    def env_steps(self) -> int:
        """The steps of all actors, including those before a resume."""

    @property
    @abstractmethod
    def update_count(self) -> int:
        """The learner's updates, including those before a resume."""

    @property
    @abstractmethod
    def is_evaluating(self) -> bool:
        """Whether an evaluation has started, and `advance` has not yet returned its result."""

    @property
    @abstractmethod
    def is_drained(self) -> bool:
        """Whether the learner has finished its work since `start_draining`."""

    @abstractmethod
    def start(self, stop_request: StopRequest) -> None:
        """Create every component. Return early if `stop_request` is requested."""

    @abstractmethod
    def advance(self) -> RunnerEvent | None:
        """Work or wait for a short time. Return an event if the driver must act on one."""

    @abstractmethod
    def start_evaluation(self, evaluation: Evaluation | None = None) -> None:
        """Start `evaluation`. Default: a periodic evaluation of the newest weights."""

    def apply_changes(self, changes: FlatConfig) -> None:
        """Change settings during the run."""
        self.changes = self.changes | changes
        self.plan.apply_changes(changes)
        self.plan.config.actors.segment = derive_segment_length(self.plan.config)

    def call_envs(self, call: EnvCall) -> None:
        """Have every training environment, now and later, take `call`. It may precede `start`."""
        self.plan.env_calls = (*self.plan.env_calls, call)

    @abstractmethod
    def start_draining(self) -> None:
        """Stop acting, and let the learner use the remaining experience. It is idempotent."""

    @abstractmethod
    def stop_training(self) -> TrainingState | None:
        """End acting, learning and any evaluation in progress. Return the state to save, if any."""

    @abstractmethod
    def get_weights(self) -> Weights | None:
        """Return the newest weights, if any are available."""

    @abstractmethod
    def get_shard_callers(self) -> list[ShardCaller | None]:
        """Return a thread-safe caller for each replay shard, or None if it is unavailable."""

    @abstractmethod
    def get_worker_statuses(self) -> list[WorkerStatus]:
        """Return the latest status of each component."""

    @abstractmethod
    def close(self) -> None:
        """Close the environments and end every process. It is safe after a failed `start`."""
