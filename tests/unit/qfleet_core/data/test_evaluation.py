import math

import pytest

from qfleet_core.data.evaluation import Episode, EpisodeLog, Evaluation, Score


def create_log(returns, **fields):
    episodes = [Episode(0, episode_return, {}) for episode_return in returns]
    return EpisodeLog(episodes, [list(range(len(returns)))], **fields)


@pytest.mark.parametrize(("target_return", "expected"), [(1.9, False), (2.1, True)])
def test_confirmation_ends_early_only_beyond_two_standard_errors(target_return, expected):
    log = create_log([-6, 6] * 18)  # The mean is 0, and its standard error is 1.
    evaluation = Evaluation(None, 100, target_return, is_confirmation=True, log=log)
    evaluation.update_stage()
    assert evaluation.has_ended_early is expected


@pytest.mark.parametrize(
    ("count", "critical_value"), [(2, 12.706), (10, 2.262), (100, 1.984), (2000, 1.961)]
)
def test_score_interval_for_sample_size_matches_t_table(count, critical_value):
    score = create_log([-1, 1] * (count // 2)).compute_score()
    margin = critical_value / (count - 1) ** 0.5  # The standard error is 1 / √(count - 1).
    assert score.interval == pytest.approx((-margin, margin), rel=1e-3)


def test_score_of_one_episode_has_no_interval_and_beats_nothing():
    score = create_log([1e9]).compute_score()
    assert score.interval is None
    assert not score.is_better_than(create_log([0, 0.1]).compute_score())


def test_score_after_dict_round_trip_is_equal():
    score = Score(1.5, 2.5, 30.0, 10, 9, cut_count=2, failed_count=3)
    assert Score.from_dict(score.to_dict()) == score


@pytest.mark.parametrize(
    ("soft_limit", "hard_limit", "expected"),
    [(math.inf, math.inf, 16), (10, math.inf, 6), (1, math.inf, 2), (10, 7.5, 3), (10, 4.5, 0)],
)
def test_choose_batch_size_at_one_second_per_episode_fits_limits(soft_limit, hard_limit, expected):
    evaluation = Evaluation(
        None,
        episode_count=100,
        min_episode_count=6,
        soft_limit_seconds=soft_limit,
        hard_limit_seconds=hard_limit,
        log=create_log([0] * 4, seconds=4.0),
    )
    assert evaluation.choose_batch_size(env_count=16) == expected
