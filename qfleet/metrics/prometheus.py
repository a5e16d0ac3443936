"""The run's Prometheus endpoint."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qfleet.metrics.sink import MetricsRecord
from qfleet.runners.messages import Role
from qfleet_core.errors import UsageError
from qfleet_core.utils.serialization import strip_prefix

# By status field: the metric's name after `qfleet_`, and its help text. Counters end in `_total`.
RUN_METRICS = {
    "env_steps": ("env_steps_total", "Environment steps taken"),
    "updates": ("updates_total", "Updates made by the learner"),
    "episodes": ("episodes_total", "Episodes finished by actors"),
    "restarts": ("restarts_total", "Processes and environments replaced after a failure"),
    "actors": ("actors", "Actors that have reported"),
    "actors_wanted": ("actors_wanted", "Actors that the run should have"),
    "checkpoint_age": ("checkpoint_age_seconds", "Training time since the last checkpoint"),
    "checkpoint_period": ("checkpoint_period_seconds", "Configured time between checkpoints"),
    "lr": ("learning_rate", "Learning rate of the last update"),
    "train_return": ("train_return", "Mean return of the actors' recent episodes"),
    "last_eval_return": ("eval_return", "Mean return of the last greedy evaluation"),
    "eval_return": ("best_eval_return", "Mean return of the saved weights"),
    "last_eval_cut": ("eval_cut_episodes", "Episodes that the last evaluation cut short"),
    "last_eval_failed": ("eval_failed_episodes", "Episodes that the last evaluation lost"),
    "loss": ("loss", "Loss of the last update"),
    "q": ("q_value", "Mean predicted value in the last update"),
    "grad_norm": ("gradient_norm", "Gradient norm before clipping"),
    "replay_ratio": ("replay_ratio", "Transitions sampled per transition inserted"),
    "entropy": ("policy_entropy", "Entropy of the policy in the last update"),
    "staleness": ("gradient_staleness_updates", "Age of the last gradient that A3C applied"),
    "stale_dropped": ("stale_gradients_total", "Gradients that A3C dropped as too old"),
    "policy_lag": ("policy_lag_updates", "Updates by which the actors' weights lag"),
}
# Likewise for each role's statistics. These have the role as a label, with the index as its value.
COMPONENT_METRICS = {
    Role.ACTOR: {
        "env_steps": ("actor_env_steps_total", "Environment steps taken by an actor"),
        "epsilon": ("actor_epsilon", "Mean epsilon of an actor's environments"),
        "return": ("actor_return", "Mean return of an actor's recent episodes"),
        "busy_seconds": ("actor_busy_seconds_total", "Time an actor spent collecting"),
        "env_seconds": ("actor_env_seconds_total", "Time an actor waited for its environments"),
        "silence": ("actor_silence_seconds", "Time since an actor's last heartbeat"),
    },
    Role.LEARNER: {
        "busy_seconds": ("learner_busy_seconds_total", "Time a learner spent updating"),
        "gpu_bytes": ("learner_gpu_memory_bytes", "GPU memory that a learner has reserved"),
    },
    Role.BUFFER: {
        "busy_seconds": ("shard_busy_seconds_total", "CPU time that a shard has used"),
        "fill": ("shard_fill_ratio", "Fraction of a shard's capacity that is in use"),
        "rows": ("shard_rows", "Transitions stored in a shard"),
        "bytes": ("shard_bytes", "Memory used by a shard's contents"),
    },
}


class PrometheusSink(Collector):
    """A `MetricsSink` that exposes the latest status, so no series outlives its component."""

    def __init__(self) -> None:
        self._status: dict[str, Any] = {}

    def write_record(self, record: MetricsRecord) -> None:
        """Keep the record's status for the next scrape."""
        self._status = record.status

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of the latest status."""
        status = self._status
        for key, (name, help_text) in RUN_METRICS.items():
            if status.get(key) is not None:
                family = _create_family(name, help_text, [])
                family.add_metric([], status[key])
                yield family
        family = _create_family("episode_info", "Mean of a number in episodes' last info", ["key"])
        for key, value in strip_prefix("info.", status).items():
            family.add_metric([key], value)
        yield family
        for role, metrics in COMPONENT_METRICS.items():
            components = [entry for entry in status.get("components", []) if entry["role"] == role]
            for key, (name, help_text) in metrics.items():
                family = _create_family(name, help_text, [role.value])
                for component in components:
                    if key in component:
                        family.add_metric([str(component["index"])], component[key])
                yield family

    @contextmanager
    def serve_metrics(self, host: str, port: int) -> Iterator[str]:
        """Listen on `host` and `port`, where 0 takes a free port. Yields the endpoint's URL.

        Raises:
            UsageError: If the address cannot be bound.
        """
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(port, addr=host, registry=registry)
        except OSError as error:
            raise UsageError(
                f"metrics.port {port} on {host} cannot be used: {error.strerror}"
            ) from None
        try:
            yield f"http://{host}:{server.server_port}/metrics"
        finally:
            server.socket.shutdown(socket.SHUT_RDWR)  # Wake the server before its next poll.
            server.shutdown()
            server.server_close()


def _create_family(
    name: str, help_text: str, labels: list[str]
) -> CounterMetricFamily | GaugeMetricFamily:
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return family_class(f"qfleet_{name}", help_text, labels=labels)
