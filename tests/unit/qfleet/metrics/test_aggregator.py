import pytest

from qfleet.metrics.aggregator import MetricsAggregator
from qfleet.runners.messages import Role, WorkerStatus
from qfleet_core.run_plan import ResumeState
from tests.support.components import create_plan


def create_aggregator(**settings):
    return MetricsAggregator(create_plan(steps=10_000, **settings))


def create_actor_status(index, generation=0, **stats):
    stats = {"env_steps": 0, "episodes": 0} | stats
    return WorkerStatus(Role.ACTOR, index, stats, generation=generation)


def create_statuses(updates=0, actor_busy_seconds=(0, 0), learner_busy_seconds=0):
    actors = [
        create_actor_status(index, busy_seconds=seconds)
        for index, seconds in enumerate(actor_busy_seconds)
    ]
    learner_stats = {"updates": updates, "busy_seconds": learner_busy_seconds}
    return [*actors, WorkerStatus(Role.LEARNER, 0, learner_stats)]


def test_compute_metrics_on_first_call_has_zero_rates_and_no_estimate():
    metrics = create_aggregator().compute_metrics(10, 4000, create_statuses(updates=100))
    assert metrics["steps_per_second"] == 0
    assert metrics["updates_per_second"] == 0
    assert metrics["seconds_left"] is None


def test_compute_metrics_on_second_call_divides_increases_by_elapsed_time():
    aggregator = create_aggregator()
    aggregator.compute_metrics(10, 4000, create_statuses(100, (1, 3), 5))
    metrics = aggregator.compute_metrics(14, 6000, create_statuses(160, (3, 7), 6))
    assert metrics["steps_per_second"] == 500  # 2,000 / 4
    assert metrics["updates_per_second"] == 15  # 60 / 4
    assert metrics["actor_busy"] == 0.75  # The actors' mean goes from 2 to 5.
    assert metrics["learner_busy"] == 0.25
    assert metrics["bottleneck"] == "actors"
    assert metrics["seconds_left"] == 8  # 4,000 steps remain.


def test_compute_metrics_after_rate_window_starts_from_last_sample_before_it():
    aggregator = create_aggregator()
    for seconds, env_steps in [(0, 0), (2, 5000), (4, 5100), (6, 5300)]:
        aggregator.compute_metrics(seconds, env_steps, create_statuses())
    metrics = aggregator.compute_metrics(10, 6300, create_statuses())
    assert metrics["steps_per_second"] == 200  # The window starts at 5: (6,300 − 5,100) / (10 − 4)


def test_compute_metrics_with_reset_or_excess_busy_time_clips_fractions():
    aggregator = create_aggregator()
    aggregator.compute_metrics(0, 0, create_statuses(0, (8, 8), 0))
    metrics = aggregator.compute_metrics(2, 0, create_statuses(0, (1, 1), 3))
    assert metrics["actor_busy"] == 0
    assert metrics["learner_busy"] == 1
    assert metrics["bottleneck"] == "learner"


@pytest.mark.parametrize(("stop_seconds", "expected"), [(7, 5), (100, 18), (1, 0)])
def test_compute_metrics_with_time_limit_estimates_earlier_end(stop_seconds, expected):
    aggregator = create_aggregator(stop__seconds=stop_seconds)
    aggregator.compute_metrics(0, 0, create_statuses())
    assert aggregator.compute_metrics(2, 1000, create_statuses())["seconds_left"] == expected


def test_compute_metrics_with_several_workers_averages_actors_and_sums_shards():
    statuses = [
        create_actor_status(0, version=90, **{"return": 10, "info.cost": 1}),
        create_actor_status(1, version=70, **{"return": 30, "info.cost": 4}),
        create_actor_status(2, version=-1),  # It has no weights and no episode yet.
        WorkerStatus(Role.LEARNER, 0, {"updates": 100, "loss": 0.5, "busy_seconds": 9}),
        WorkerStatus(Role.BUFFER, 0, {"rows": 30, "bytes": 700, "inserted": 40, "sampled": 400}),
        WorkerStatus(Role.BUFFER, 1, {"rows": 50, "bytes": 900, "inserted": 60, "sampled": 300}),
    ]
    metrics = create_aggregator(actors__count=4).compute_metrics(1, 100, statuses)
    expected = {
        "actors": 3,
        "actors_wanted": 4,
        "train_return": 20,
        "info.cost": 2.5,
        "policy_lag": 20,
        "loss": 0.5,
        "replay_rows": 80,
        "replay_bytes": 1600,
        "replay_ratio": 7,  # 700 / 100, and not the mean of 10 and 5.
    }
    assert {name: metrics[name] for name in expected} == expected
    assert "busy_seconds" not in metrics


def test_count_episodes_after_resume_and_replacement_includes_ended_actors():
    plan = create_plan()
    plan.start = ResumeState(episodes=100)
    aggregator = MetricsAggregator(plan)
    first_actors = [create_actor_status(0, episodes=5), create_actor_status(1, episodes=7)]
    assert aggregator.count_episodes(first_actors) == 112
    assert aggregator.count_episodes([create_actor_status(0, generation=1, episodes=2)]) == 114
