import numpy as np
import pytest
from gymnasium.spaces import Box

from qfleet_core.errors import RunError, UsageError
from qfleet_learner.learner import Learner
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor, create_plan, set_constant_output
from tests.support.envs import ConstantEnv, NonFiniteEnv, ScriptedEnv
from tests.support.evaluators import create_evaluator, evaluate_weights


class RandomObservationEnv(ScriptedEnv):
    def get_observation(self):
        return np.float32([self.np_random.random()])


class RewardObservationEnv(ScriptedEnv):
    """Its observation is the next reward."""

    def get_observation(self):
        return np.float32([self.rewards[self.step_count % len(self.rewards)]])


def collect_first_observations_and_actions(seed):
    """Return the first observation of each of 8 environments, and the actions of each actor."""
    plan = create_plan(RandomObservationEnv, actors__count=4, actors__envs=2, seed=seed)
    segments = [create_actor(plan, index).collect_segment(0).experience for index in range(4)]
    observations = [segment.frames["vector"].reshape(2, -1)[:, 0] for segment in segments]
    return np.concatenate(observations).tolist(), [segment.action.tolist() for segment in segments]


def test_actors_with_one_seed_have_distinct_and_reproducible_random_streams():
    observations, actions = collect_first_observations_and_actions(seed=0)
    assert len(set(observations)) == 8
    assert actions[0] != actions[1]
    assert collect_first_observations_and_actions(seed=0) == (observations, actions)
    other_observations, _ = collect_first_observations_and_actions(seed=1)
    assert set(other_observations).isdisjoint(observations)


def test_actor_after_load_weights_acts_with_them_and_reports_their_version():
    actor = create_actor(create_plan(ConstantEnv, "dqn", exploration__end=0, algorithm__n_step=1))
    set_constant_output(actor.network, [0.0, 1.0])
    weights_for_action_one = actor.flat_weights.get_weights(5)
    set_constant_output(actor.network, [1.0, 0.0])
    assert not actor.collect_segment(10**6).experience.action.any()
    actor.load_weights(weights_for_action_one)
    actor.collect_segment(10**6)  # Its first step is the previous segment's lookahead.
    message = actor.collect_segment(10**6)
    assert message.weights_version == 5
    assert message.experience.action.all()


def test_synchronous_actor_after_one_segment_needs_new_weights():
    actor = create_actor(create_plan(preset="a2c"))
    assert actor.can_collect
    actor.collect_segment(0)
    assert not actor.can_collect
    actor.load_weights(actor.flat_weights.get_weights(1))
    assert actor.can_collect


@pytest.mark.parametrize(("field", "value"), [("reward", "nan"), ("observation", "inf")])
def test_actor_with_non_finite_value_names_the_actor_environment_and_step(field, value):
    with pytest.raises(UsageError, match=f"{field} (is nan|contains NaN or infinity) at step 7"):
        create_plan(NonFiniteEnv, env__kwargs={"field": field})
    plan = create_plan(ScriptedEnv, actors__count=3)
    plan.config.env.id = lambda: NonFiniteEnv(field)
    message = f"the {field} is {value} in actor 2, environment 0, at its step 7$"
    with pytest.raises(RunError, match=message):
        create_actor(plan, 2).collect_segment(0)


@pytest.mark.parametrize("reward", [np.inf, -np.inf, np.nan])
def test_actor_with_reward_clipping_still_reports_a_non_finite_reward(reward):
    plan = create_plan(ScriptedEnv, env__clip_rewards=True)
    plan.config.env.id = lambda: ScriptedEnv([5, reward, 5])
    message = f"the reward is {reward} in actor 0, environment 0, at its step 2$"
    with pytest.raises(RunError, match=message):
        create_actor(plan).collect_segment(0)


@pytest.mark.parametrize("preset", ["naf", "q-sampling", "q-ascent", "ppo"])
def test_actor_with_asymmetric_action_bounds_reaches_but_never_exceeds_them(preset):
    space = Box(np.float32([-0.01, 200.1]), np.float32([0.07, 1000.3]))
    plan = create_plan(lambda: ConstantEnv(action_space=space), preset, actors__envs=2)
    actor = create_actor(plan)
    rng = np.random.default_rng(0)
    for parameter in actor.network.parameters():
        parameter.detach().numpy()[:] = rng.normal(size=parameter.shape)
    actor.load_weights(actor.flat_weights.get_weights(1))
    actor.collect_segment(0)  # The environment asserts that each action is within the bounds.
    actions = np.concatenate([env.unwrapped.received_actions for env in actor.envs.envs])
    assert ((actions == space.low) | (actions == space.high)).any()


def test_observation_statistics_with_replayed_samples_count_each_observation_once():
    learner = None
    for observations in ([1, 2, 3], [5, 7]):
        plan = create_plan(
            RewardObservationEnv,
            env__kwargs={"rewards": observations},
            actors__envs=1,
            actors__segment=len(observations),
            algorithm__n_step=1,
            replay__warmup=1,
            replay__ratio=None,
        )
        learner = learner or Learner(plan)
        shard = ReplayShard(plan, 0)
        shard.insert(create_actor(plan).collect_segment(0))
        for _ in range(5):
            learner.learn_from_sample(shard.sample(0), 0)
    statistics = learner.observation_statistics
    assert statistics.count == 5
    assert [*statistics.mean, *statistics.variance] == pytest.approx([3.6, 4.64])

    evaluator = create_evaluator(plan)
    evaluate_weights(evaluator, learner.get_weights())
    normalizer = evaluator.network.encoder.normalizer
    assert normalizer.mean.item() == pytest.approx(3.6, rel=1e-4)
    assert normalizer.inverse_std.item() ** -2 == pytest.approx(4.64, rel=1e-4)
