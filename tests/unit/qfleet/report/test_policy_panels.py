import pytest

from qfleet.evaluation.episode import EpisodeStep
from qfleet.report.policy_panels import compute_observed_returns


@pytest.mark.parametrize(("terminated", "expected_returns"), [(True, [2, 2]), (False, [4, 6])])
def test_observed_returns_at_episode_end_bootstrap_only_without_termination(
    terminated, expected_returns
):
    steps = [
        EpisodeStep({}, None, reward=0, terminated=False),
        EpisodeStep({}, None, reward=1, terminated=False),
        EpisodeStep({}, None, reward=2, terminated=terminated),
    ]
    assert compute_observed_returns(steps, last_value=8, gamma=0.5).tolist() == expected_returns
