"""Sends a run's metrics to its sinks, and its status and weights to its control channels."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qfleet.control.channel import ControlChannel
from qfleet.metrics.aggregator import MetricsAggregator
from qfleet.metrics.sink import MetricsRecord, MetricsSink
from qfleet.runners.base import Runner
from qfleet.runners.messages import Role, WorkerStatus
from qfleet_core.data.evaluation import Evaluation, Score, compute_mean_info
from qfleet_core.data.weights import Weights
from qfleet_core.utils.serialization import add_prefix

logger = logging.getLogger("qfleet")

# Weights for `follow_policy` are published once a second, or less often to stay under this rate.
MAX_PUBLISHED_BYTES_PER_SECOND = 2e6


class WarningLog:
    """The warnings for the summary of the run at `location`. Each is logged once.

    Attributes:
        messages: The warnings so far.
    """

    def __init__(self, location: str) -> None:
        self.messages: list[str] = []
        self._location = location

    def add_warning(self, message: str) -> None:
        """Log and keep `message`, unless it was added before."""
        if message not in self.messages:
            self.messages.append(message)
            logger.warning(message)

    @contextmanager
    def suppress_write_errors(self) -> Iterator[None]:
        """Turn an `OSError` into a warning, because disk space may be freed before the run ends."""
        try:
            yield
        except OSError as error:
            self.add_warning(f"could not write to {self._location}: {error.strerror or error}")


@dataclass(frozen=True)
class DriverStatus:
    """The part of a run's status that only the driver knows.

    Attributes:
        status: `running`, `solved`, `finished`, `stopped` or `failed`.
        seconds: The training time.
        best_score: The score of the saved weights.
        last_score: The score of the most recent evaluation.
        checkpoint_age: The training time since the last checkpoint.
        activity: `training`, or what the run does instead: `evaluating` or `saving`.
    """

    status: str
    seconds: float
    best_score: Score | None
    last_score: Score | None
    checkpoint_age: float
    activity: str = "training"


class MetricsReporter:
    """Publishes the state of `runner`.

    Args:
        runner: The source of the components' statuses and of the weights.
        sinks: Receive every record.
        channels: Receive every status, and the weights from time to time.
        warning_log: Receives warnings about training, and write errors.
        metrics_url: The address of the Prometheus endpoint, if there is one.
    """

    def __init__(
        self,
        runner: Runner,
        sinks: Sequence[MetricsSink],
        channels: Sequence[ControlChannel],
        warning_log: WarningLog,
        metrics_url: str | None = None,
    ) -> None:
        self._runner = runner
        self._plan = runner.plan
        self._sinks = sinks
        self._channels = channels
        self._warning_log = warning_log
        self._metrics_url = metrics_url
        self._aggregator = MetricsAggregator(runner.plan)
        self._next_line_seconds = 0.0
        self._next_weights_seconds = 0.0
        # During an evaluation: the metrics at its start, and the later lines, which wait for it.
        self._evaluation_line: dict[str, Any] | None = None
        self._pending_lines: list[dict[str, Any]] = []
        self._earlier_line_count = 0  # The pending lines of an evaluation that was cancelled.

    def count_episodes(self) -> int:
        """Return the number of episodes that actors have finished in the whole run."""
        return self._aggregator.count_episodes(self._runner.get_worker_statuses())

    def begin_evaluation(self, driver: DriverStatus) -> None:
        """Keep the current metrics, so that an evaluation is logged at the step of its weights."""
        self._earlier_line_count = len(self._pending_lines)
        self._evaluation_line = self._compute_metrics(driver, self._runner.get_worker_statuses())

    def end_evaluation(self, driver: DriverStatus, evaluation: Evaluation) -> None:
        """Log `evaluation`, before the lines since `begin_evaluation`."""
        line = self._evaluation_line
        self._evaluation_line = None
        if line and (score := evaluation.log.compute_score()):
            mean_info = add_prefix("eval_info.", compute_mean_info(evaluation.log.episodes))
            line = line | get_score_fields(score) | mean_info
            line["eval_updates"] = evaluation.weights.version
            self._pending_lines.insert(self._earlier_line_count, line)
        self.publish_metrics(driver)

    def publish_metrics(self, driver: DriverStatus, force_line: bool = False) -> None:
        """Publish one record. Nothing is published until the learner has reported.

        Args:
            driver: The driver's part of the status.
            force_line: Bring the log up to date, even before `metrics.seconds` have passed or
                during an evaluation.
        """
        statuses = self._runner.get_worker_statuses()
        metrics = self._compute_metrics(driver, statuses)
        if not metrics:
            return
        self._check_warnings(metrics, statuses)
        if force_line or driver.seconds >= self._next_line_seconds:
            self._next_line_seconds = driver.seconds + self._plan.config.metrics.seconds
            self._pending_lines.append(metrics)
        log_lines = []
        if force_line or not self._evaluation_line:
            log_lines = self._pending_lines
            self._pending_lines = []
            self._earlier_line_count = 0
        record = MetricsRecord(metrics | self._get_status_fields(driver, statuses), log_lines)
        for sink in self._sinks:
            with self._warning_log.suppress_write_errors():
                sink.write_record(record)
        weights = self._get_weights_if_due(driver)
        for channel in self._channels:
            with self._warning_log.suppress_write_errors():
                channel.publish_status(record.status, weights)

    def _compute_metrics(
        self, driver: DriverStatus, statuses: list[WorkerStatus]
    ) -> dict[str, Any] | None:
        if not any(status.role == Role.LEARNER for status in statuses):
            return None
        runner = self._runner
        metrics = self._aggregator.compute_metrics(driver.seconds, runner.env_steps, statuses)
        return metrics | {"restarts": runner.restart_log.count}

    def _get_status_fields(
        self, driver: DriverStatus, statuses: list[WorkerStatus]
    ) -> dict[str, Any]:
        """Return the fields that `status.json` has, and a line of `metrics.jsonl` does not."""
        components = [
            {"role": status.role.value, "index": status.index, "pid": status.pid}
            | {"node": status.node, **status.stats}
            for status in statuses
            if status.pid
        ]
        return {
            "status": driver.status,
            "activity": driver.activity if driver.status == "running" else None,
            **get_score_fields(driver.best_score),
            **add_prefix("last_", get_score_fields(driver.last_score)),
            "checkpoint_age": driver.checkpoint_age,
            "checkpoint_period": self._plan.config.checkpoint.seconds,
            "changes": self._runner.changes,
            "time": time.time(),
            "metrics_url": self._metrics_url,
            "components": components,
        }

    def _get_weights_if_due(self, driver: DriverStatus) -> Weights | None:
        is_too_soon = driver.status == "running" and driver.seconds < self._next_weights_seconds
        if is_too_soon or driver.status == "failed":
            return None
        weights = self._runner.get_weights()
        size = weights.values.nbytes if weights else 0
        self._next_weights_seconds = driver.seconds + max(1, size / MAX_PUBLISHED_BYTES_PER_SECOND)
        return weights

    def _check_warnings(self, metrics: dict[str, Any], statuses: list[WorkerStatus]) -> None:
        progress = self._plan.compute_progress(metrics["env_steps"])
        if message := self._plan.config.algorithm.get_training_warning(metrics, progress):
            self._warning_log.add_warning(message)
        if any(status.stats.get("evicted_early") for status in statuses):
            self._warning_log.add_warning(
                "replay reached replay.memory_gb, and holds less than replay.capacity"
            )


def get_score_fields(score: Score | None) -> dict[str, Any]:
    """Return `score` as `summary.json`, `status.json` and `metrics.jsonl` show it."""
    return {
        "eval_return": score.mean if score else None,
        "eval_interval": list(score.interval) if score and score.interval else None,
        "eval_episodes": score.episode_count if score else 0,
        "eval_cut": score.cut_count if score else 0,
        "eval_failed": score.failed_count if score else 0,
        "eval_deterministic": not (score and score.is_sampled),
    }
