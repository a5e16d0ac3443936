import inspect
import math

import pytest

import qfleet
from tests.support.runs import STORED_DIRECTORY

# Sutton and Barto, Reinforcement Learning: An Introduction, Example 6.4.
EPISODES = [[("A", 0, 0), ("B", 0, 0)], *[[("B", 0, 1)]] * 6, [("B", 0, 0)]]
RUN = STORED_DIRECTORY / "format-1"


@pytest.mark.parametrize(("method", "expected_value"), [("td", 0.75), ("monte-carlo", 0)])
def test_estimate_values_on_textbook_episodes_returns_textbook_values(method, expected_value):
    critic = qfleet.estimate_values(EPISODES, method)
    assert critic.v("A") == expected_value
    assert critic.q("A", 0) == expected_value
    assert critic.v("B") == 0.75


def test_estimate_values_by_td_on_self_loop_converges_to_fixed_point():
    # Half of the visits have reward 1 and stay, and half terminate: V = ½ (1 + ½ V).
    critic = qfleet.estimate_values([[("s", "stay", 1), ("s", "go", 0)]], gamma=0.5)
    assert critic.v("s") == pytest.approx(2 / 3)
    assert critic.q("s", "stay") == pytest.approx(4 / 3)


def test_estimate_values_by_monte_carlo_discounts_within_each_episode():
    episodes = [[("A", 0, 1), ("B", 0, 4)], [("C", 0, 100)]]
    critic = qfleet.estimate_values(episodes, "monte-carlo", gamma=0.5)
    assert critic.state_values == {"A": 3, "B": 4, "C": 100}


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ([], {}, "there are no recorded steps"),
        ([[("A", 0, math.nan)]], {}, "a recorded reward is NaN"),
        (EPISODES, {"method": "mc"}, "method is 'mc'"),
        (EPISODES, {"gamma": 2}, "gamma is 2"),
        (EPISODES, {"steps": 100, "seed": 0}, "steps, seed would be ignored"),
        (RUN, {"steps": 15}, "steps is 15: it should be at least 16"),
        (RUN, {"epsilon": 1.5}, "epsilon is 1.5"),
    ],
)
def test_estimate_values_with_invalid_argument_raises_usage_error(source, arguments, message):
    with pytest.raises(qfleet.UsageError, match=message):
        qfleet.estimate_values(source, **arguments)


def test_estimate_values_signature_lists_every_documented_parameter():
    parameters = inspect.signature(qfleet.estimate_values).parameters
    assert list(parameters) == ["source", "method", "gamma", "steps", "epsilon", "seed"]
