"""Combines the statuses of all components into the metrics of the run."""

from collections import deque
from statistics import fmean
from typing import Any

from qfleet.runners.messages import Role, WorkerStatus
from qfleet_core.run_plan import RunPlan

RATE_WINDOW_SECONDS = 5
# A learner's statistics that describe its process, and not the run.
_PROCESS_STATS = ("busy_seconds", "silence")


class MetricsAggregator:
    """Computes the lines of `metrics.jsonl` for the run in `plan`."""

    def __init__(self, plan: RunPlan) -> None:
        self._plan = plan
        self._episodes_by_actor: dict[tuple[int, int], float] = {}
        self._total_history: deque[tuple[float, dict[str, float]]] = deque()

    def compute_metrics(
        self, seconds: float, env_steps: int, statuses: list[WorkerStatus]
    ) -> dict[str, Any]:
        """Return the run's metrics.

        Args:
            seconds: The training time.
            env_steps: The steps of all actors.
            statuses: The latest status of each component. There must be a learner's.
        """
        learner_stats = next(status.stats for status in statuses if status.role == Role.LEARNER)
        update_count = learner_stats["updates"]
        totals = {
            "env_steps": env_steps,
            "updates": update_count,
            "actor_busy": fmean(_collect_stat(statuses, Role.ACTOR, "busy_seconds") or [0]),
            "learner_busy": fmean(_collect_stat(statuses, Role.LEARNER, "busy_seconds") or [0]),
        }
        rates = self._compute_rates(seconds, totals)
        return {
            "seconds": round(seconds, 3),
            "env_steps": env_steps,
            **{name: value for name, value in learner_stats.items() if name not in _PROCESS_STATS},
            "episodes": self.count_episodes(statuses),
            "actors": len(_collect_stat(statuses, Role.ACTOR, "env_steps")),
            "actors_wanted": self._plan.actor_count,
            "steps_per_second": rates["env_steps"],
            "updates_per_second": rates["updates"],
            "actor_busy": min(max(rates["actor_busy"], 0.0), 1.0),
            "learner_busy": min(max(rates["learner_busy"], 0.0), 1.0),
            "bottleneck": "actors" if rates["actor_busy"] > rates["learner_busy"] else "learner",
            "seconds_left": self._estimate_seconds_left(seconds, env_steps, rates["env_steps"]),
            **_compute_actor_metrics(statuses, update_count),
            **_compute_replay_metrics(statuses),
        }

    def count_episodes(self, statuses: list[WorkerStatus]) -> int:
        """Return the episodes of the whole run, including those of actors that have ended."""
        for status in statuses:
            if status.role == Role.ACTOR:
                key = (status.index, status.generation)
                previous_count = self._episodes_by_actor.get(key, 0)
                self._episodes_by_actor[key] = max(previous_count, status.stats["episodes"])
        return self._plan.start.episodes + int(sum(self._episodes_by_actor.values()))

    def _compute_rates(self, seconds: float, totals: dict[str, float]) -> dict[str, float]:
        """Return the increase per second of each total, over about `RATE_WINDOW_SECONDS`."""
        history = self._total_history
        history.append((seconds, totals))
        while len(history) > 2 and history[1][0] < seconds - RATE_WINDOW_SECONDS:
            history.popleft()
        start_seconds, start_totals = history[0]
        elapsed_seconds = seconds - start_seconds or 1
        return {name: (totals[name] - start_totals[name]) / elapsed_seconds for name in totals}

    def _estimate_seconds_left(
        self, seconds: float, env_steps: int, steps_per_second: float
    ) -> float | None:
        config = self._plan.config
        estimates = []
        if steps_per_second:
            estimates.append((config.steps - env_steps) / steps_per_second)
        if config.stop.seconds:
            estimates.append(config.stop.seconds - seconds)
        return max(min(estimates), 0) if estimates else None


def compute_training_return(statuses: list[WorkerStatus]) -> float | None:
    """Return the mean of the actors' recent returns, or None before an episode has ended."""
    returns = _collect_stat(statuses, Role.ACTOR, "return")
    return fmean(returns) if returns else None


def _collect_stat(statuses: list[WorkerStatus], role: Role, name: str) -> list[float]:
    return [
        status.stats[name] for status in statuses if status.role == role and name in status.stats
    ]


def _compute_actor_metrics(statuses: list[WorkerStatus], update_count: float) -> dict[str, float]:
    metrics = {}
    if (training_return := compute_training_return(statuses)) is not None:
        metrics["train_return"] = training_return
    if magnitudes := _collect_stat(statuses, Role.ACTOR, "max_abs_reward"):
        metrics["max_abs_reward"] = max(magnitudes)
    info_names = {name for status in statuses for name in status.stats if name.startswith("info.")}
    for name in sorted(info_names):
        metrics[name] = fmean(_collect_stat(statuses, Role.ACTOR, name))
    versions = _collect_stat(statuses, Role.ACTOR, "version")
    if loaded_versions := [version for version in versions if version >= 0]:
        metrics["policy_lag"] = max(0, update_count - fmean(loaded_versions))
    return metrics


def _compute_replay_metrics(statuses: list[WorkerStatus]) -> dict[str, float]:
    inserted_count = sum(_collect_stat(statuses, Role.BUFFER, "inserted"))
    if not inserted_count:
        return {}
    return {
        "replay_rows": sum(_collect_stat(statuses, Role.BUFFER, "rows")),
        "replay_bytes": sum(_collect_stat(statuses, Role.BUFFER, "bytes")),
        "replay_ratio": sum(_collect_stat(statuses, Role.BUFFER, "sampled")) / inserted_count,
    }
