import numpy as np
import pytest
from gymnasium.spaces import Discrete

from qfleet_core.algorithms.exploration import (
    ApexEpsilonGreedy,
    Boltzmann,
    DecayingEpsilonGreedy,
    EpsilonGreedy,
    GaussianActionNoise,
    Greedy,
    compute_decayed_value,
    create_exploration_strategy,
)
from qfleet_core.networks.base import ILLEGAL_ACTION_SCORE
from qfleet_core.networks.value_heads import PopArtHead
from qfleet_core.settings import ExplorationSettings
from tests.support.components import create_actor, create_plan, set_constant_output
from tests.support.envs import ConstantEnv
from tests.support.updaters import create_continuous_env

SAMPLE_COUNT = 20_000


def measure_action_frequencies(strategy, q_values):
    """Return the frequency of each action in `SAMPLE_COUNT` environments with `q_values`."""
    batch = np.tile(q_values, (SAMPLE_COUNT, 1, 1))
    actions = strategy.select_action(batch, np.random.default_rng(0))
    return (np.bincount(actions.ravel(), minlength=len(q_values)) / SAMPLE_COUNT).tolist()


@pytest.mark.parametrize(
    ("preset", "settings", "expected_class"),
    [
        ("apex", {}, ApexEpsilonGreedy),
        ("rainbow", {}, ApexEpsilonGreedy),
        ("dqn", {}, DecayingEpsilonGreedy),
        ("dqn", {"exploration__kind": "boltzmann"}, Boltzmann),
        ("noisy-dqn", {}, Greedy),
    ],
)
def test_create_exploration_strategy_follows_the_settings(preset, settings, expected_class):
    plan = create_plan(preset=preset, **settings)
    assert type(create_exploration_strategy(plan, 0, PopArtHead())) is expected_class


@pytest.mark.parametrize(
    ("decay", "expected"), [("linear", [1, 0.505, 0.01]), ("exponential", [1, 0.1, 0.01])]
)
def test_decayed_value_falls_over_its_fraction_of_the_run_and_then_stays(decay, expected):
    settings = ExplorationSettings(start=1, end=0.01, fraction=0.5, decay=decay)
    values = [compute_decayed_value(settings, progress) for progress in (0, 0.25, 0.9)]
    assert values == pytest.approx(expected)


def test_greedy_selects_the_best_choice_of_each_head():
    q_values = np.array([[[1, 3, 2], [6, 4, 5]]])
    assert Greedy().select_action(q_values, np.random.default_rng(0)).tolist() == [[1, 0]]


def test_epsilon_greedy_explores_uniformly_among_legal_actions():
    strategy = EpsilonGreedy(np.full(SAMPLE_COUNT, 0.3))
    frequencies = measure_action_frequencies(strategy, [1, ILLEGAL_ACTION_SCORE, 2, 0])
    assert frequencies == pytest.approx([0.1, 0, 0.8, 0.1], rel=0.05)


def test_epsilon_greedy_uses_each_environments_own_epsilon():
    strategy = EpsilonGreedy(np.tile([0, 1], SAMPLE_COUNT // 2))
    q_values = np.tile([1.0, 0.0], (SAMPLE_COUNT, 1, 1))
    actions = strategy.select_action(q_values, np.random.default_rng(0))
    assert actions.reshape(-1, 2).mean(axis=0) == pytest.approx([0, 0.5], rel=0.05)


def test_epsilon_greedy_with_tied_q_values_selects_uniformly():
    settings = {"actors__envs": 16, "actors__segment": 250, "exploration__base": 0}
    plan = create_plan(lambda: ConstantEnv(action_space=Discrete(4)), "q-table", **settings)
    counts = np.bincount(create_actor(plan).collect_segment(0).experience.action.ravel())
    assert counts == pytest.approx([1000] * 4, abs=150)


def test_apex_epsilons_of_eight_actors_span_the_whole_range():
    plan = create_plan(actors__count=8, actors__envs=1)
    epsilons = [create_actor(plan, index).get_stats()["epsilon"] for index in range(8)]
    assert epsilons == pytest.approx([0.4**power for power in range(1, 9)])


def test_apex_epsilons_of_few_environments_are_the_highest_levels():
    assert create_actor(create_plan(actors__envs=1)).get_stats()["epsilon"] == 0.4
    policy = create_actor(create_plan(actors__envs=2)).policy
    assert policy.get_exploration_levels() == pytest.approx([0.4, 0.16])


def test_apex_epsilons_after_actor_count_change_are_redistributed():
    plan = create_plan(actors__count=8, actors__envs=1)
    strategy = ApexEpsilonGreedy(plan, 7)
    plan.apply_changes({"actors.count": 15})
    strategy.update_schedule(0)
    assert strategy.epsilons == pytest.approx([0.4**4.5])


def test_decaying_epsilon_during_the_run_is_the_same_in_every_environment():
    strategy = DecayingEpsilonGreedy(ExplorationSettings(start=1, end=0, fraction=0.5), 2)
    assert strategy.epsilons.tolist() == [1, 1]
    strategy.update_schedule(0.125)
    assert strategy.epsilons.tolist() == [0.75, 0.75]


def test_decaying_epsilon_late_in_the_run_is_the_fraction_of_random_actions():
    actor = create_actor(create_plan(ConstantEnv, "dqn", actors__segment=250, exploration__end=0.5))
    set_constant_output(actor.network, [0.0, 1.0])
    actions = actor.collect_segment(total_env_steps=900_000).experience.action
    assert actions.mean() == pytest.approx(0.75, abs=0.03)


def test_boltzmann_samples_the_softmax_at_the_scheduled_temperature_times_the_value_scale():
    value_head = PopArtHead()
    value_head.scale.fill_(4)
    strategy = Boltzmann(ExplorationSettings(start=1, end=0, fraction=1), value_head)
    strategy.update_schedule(0.5)
    frequencies = measure_action_frequencies(strategy, [0, 2 * np.log(3), ILLEGAL_ACTION_SCORE])
    assert strategy.temperature == 2
    assert frequencies == pytest.approx([0.25, 0.75, 0], rel=0.03)
    strategy.update_schedule(1)
    assert measure_action_frequencies(strategy, [0, 1e-3]) == [0, 1]


@pytest.mark.parametrize(
    ("is_untrained", "expected_weight", "expected_stds"),
    [(True, 0, [3**-0.5, 3**-0.5]), (False, 1, [0.4, 0.16])],
)
def test_gaussian_action_noise_is_uniform_only_while_untrained(
    is_untrained, expected_weight, expected_stds
):
    settings = {"actors__envs": 2, "exploration__base": 0.4, "exploration__spread": 7}
    noise = GaussianActionNoise(create_plan(create_continuous_env, "naf", **settings), 0)
    noise.update_schedule(is_untrained)
    rng = np.random.default_rng(0)
    samples = np.array([noise.sample_noise(rng) for _ in range(2000)])
    assert noise.greedy_action_weight == expected_weight
    assert (samples.shape, samples.dtype) == ((2000, 2, 2), np.float32)
    assert samples.std(axis=(0, 2)) == pytest.approx(expected_stds, rel=0.05)
    assert (np.abs(samples).max() <= 1) == is_untrained
