"""Names the component that limited a run's throughput, and the setting that would raise it."""

from statistics import median

from qfleet.config.flattening import FlatConfig
from qfleet.report.run_data import StoredRun

# The settings that control how often experience is reused. A config has at most one of them.
_REUSE_KEYS = ("replay.ratio", "algorithm.epochs")


def describe_bottleneck(runs: list[StoredRun]) -> str:
    """Return a few sentences on `runs`, which have the same settings."""
    lines = [line for run in runs for line in run.metric_lines if line.get("steps_per_second")]
    if not lines:
        return "Not known yet."
    actor_utilization = median(line["actor_busy"] for line in lines)
    learner_utilization = median(line["learner_busy"] for line in lines)
    config = runs[0].config
    is_local = config["runner"] == "local"
    # The local runner spends the rest of its time on evaluation.
    remaining_fraction = 1 - actor_utilization - learner_utilization
    if is_local and remaining_fraction > max(actor_utilization, learner_utilization):
        component = "Evaluation"
        advice = "raise eval.every, or lower eval.episodes"
    elif actor_utilization > learner_utilization:
        component = "The actors"
        advice = f"{'set runner=ray' if is_local else 'raise actors.count'}, or raise actors.envs"
    else:
        component = "The learner"
        advice = f"{_suggest_learner_setting(config)}, or use a GPU"
    return (
        f"{component}. Actors were busy {actor_utilization:.0%} of the time, and the learner "
        f"{learner_utilization:.0%}. To increase throughput, {advice}."
    )


def _suggest_learner_setting(config: FlatConfig) -> str:
    key = next((key for key in _REUSE_KEYS if key in config), None)
    if key is None:
        return "raise actors.envs"
    if config[key] is None:
        return "raise algorithm.batch_size"
    return f"lower {key} (now {config[key]})"
