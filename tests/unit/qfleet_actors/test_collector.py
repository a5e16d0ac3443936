"""The transitions that an actor collects, as a replay shard returns them."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import (
    collect_transitions,
    create_actor,
    create_plan,
    read_all_transitions,
)
from tests.support.envs import ConstantEnv, ScriptedEnv, create_sequence_factory

create_simple_plan = partial(
    create_plan, actors__envs=1, algorithm__gamma=0.5, algorithm__cut_returns=False
)


def list_observation_pairs(transitions):
    observations = transitions.observation["vector"].ravel()
    return list(zip(observations, transitions.next_observation["vector"].ravel(), strict=True))


def test_collector_at_autoreset_stores_no_transition_between_episodes():
    plan = create_simple_plan(ScriptedEnv, actors__segment=8, algorithm__n_step=1)
    assert list_observation_pairs(collect_transitions(plan)) == [(0, 1), (1, 2), (2, 3)] * 2


def test_collector_on_vectorized_cartpole_stores_only_valid_steps():
    transitions = collect_transitions(create_plan(algorithm__n_step=1, actors__segment=200))
    assert (transitions.discount == 0).sum() > 50
    assert (transitions.reward == 1).all()
    position, velocity, *_ = transitions.observation["vector"][:, 0].T
    next_position = transitions.next_observation["vector"][:, 0, 0]
    np.testing.assert_allclose(next_position, position + 0.02 * velocity, atol=1e-6)


@pytest.mark.parametrize(
    ("terminated", "truncated", "discounts"),
    [(False, True, [0.125, 0.25, 0.5]), (True, False, [0, 0, 0]), (True, True, [0, 0, 0])],
)
def test_collector_at_episode_end_keeps_the_shorter_returns(terminated, truncated, discounts):
    kwargs = {"rewards": [1, 2, 4], "terminated": terminated, "truncated": truncated}
    plan = create_simple_plan(ScriptedEnv, env__kwargs=kwargs, actors__segment=3)
    transitions = collect_transitions(plan)
    assert transitions.reward.tolist() == [3, 4, 4]
    assert transitions.discount.tolist() == discounts
    assert transitions.next_observation["vector"].ravel().tolist() == [3, 3, 3]


def test_collector_with_two_environments_never_mixes_their_rewards():
    factory = create_sequence_factory(
        ScriptedEnv([1], terminated=False), ScriptedEnv([100], terminated=False)
    )
    plan = create_simple_plan(factory, actors__segment=4, actors__envs=2)
    assert sorted(collect_transitions(plan, segment_count=3).reward) == [1.75] * 12 + [175] * 12


def test_collector_with_reward_clipping_clips_each_reward_before_summing():
    plan = create_simple_plan(
        lambda: ScriptedEnv([10, -8, 0.5]), actors__segment=3, env__clip_rewards=True
    )
    assert collect_transitions(plan).reward.tolist() == [1 - 0.5 + 0.125, -1 + 0.25, 0.5]


def test_collector_with_environment_that_mutates_arrays_stores_the_original_values():
    class MutatingEnv(gymnasium.Env):
        observation_space = Box(0, 100, (1,))
        action_space = Box(-1, 1, (1,), np.float64)

        def reset(self, *, seed=None, options=None):
            self.observation = np.zeros(1, np.float32)
            self.received_actions = []
            return self.observation, {}

        def step(self, action):
            self.received_actions.append(action[0])
            action[:] = 0
            self.observation += 1
            return self.observation, 0, False, False, {}

    plan = create_plan(MutatingEnv, "naf", actors__envs=1, actors__segment=3, algorithm__n_step=1)
    env = MutatingEnv()
    plan.config.env.id = lambda: env
    transitions = collect_transitions(plan)
    assert list_observation_pairs(transitions) == [(0, 1), (1, 2), (2, 3)]
    assert transitions.action.ravel().tolist() == env.received_actions[:3]
    assert all(env.received_actions)


def test_collector_with_frame_stacking_never_stacks_across_episodes():
    class NumberedEpisodeEnv(ScriptedEnv):
        first_observation = -5

        def reset(self, **kwargs):
            self.first_observation += 6
            return super().reset(**kwargs)

        def get_observation(self):
            return np.float32([self.first_observation + self.step_count])

    plan = create_simple_plan(
        NumberedEpisodeEnv,
        env__kwargs={"rewards": [0, 0], "terminated": False, "truncated": True},
        env__stack=2,
        actors__segment=4,
        algorithm__n_step=1,
    )
    transitions = collect_transitions(plan)
    assert transitions.observation["vector"][..., 0].tolist() == [[1, 1], [1, 2], [7, 7]]
    assert transitions.next_observation["vector"][..., 0].tolist() == [[1, 2], [2, 3], [7, 8]]


def test_collector_with_float64_observation_keeps_its_fraction():
    env = ConstantEnv(Box(0, 1, (1,), np.float64), observation=np.array([0.25]))
    assert collect_transitions(create_plan(lambda: env)).observation["vector"][0].item() == 0.25


def test_collector_with_large_image_stores_it_compressed_and_lossless():
    image = np.arange(64 * 64 * 3).reshape(64, 64, 3).astype(np.uint8)
    plan = create_plan(lambda: ConstantEnv(Box(0, 255, image.shape, np.uint8), observation=image))
    shard = ReplayShard(plan, 0)
    shard.insert(create_actor(plan).collect_segment(0))
    assert len(shard.ring.compressed_frames["image0"].blocks[0]) < image.size / 10
    restored = read_all_transitions(shard, plan.spec).observation["image0"]
    assert restored.dtype == np.uint8
    assert (restored[0, 0] == image).all()


class LoggingEnv(gymnasium.Env):
    """Logs its random episodes. Each observation is a number that no other observation has."""

    observation_space = Box(0, 1e6, (1,))
    action_space = Discrete(3)

    def __init__(self, env_index):
        self.frame = env_index * 1000
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame += 1
        self.episodes.append({"frames": [self.frame], "steps": []})
        return np.float32([self.frame]), {}

    def step(self, action):
        self.frame += 1
        reward = self.np_random.integers(8)
        terminated, truncated = self.np_random.random(2) < 0.15
        self.episodes[-1]["frames"].append(self.frame)
        self.episodes[-1]["steps"].append((action, reward, terminated))
        return np.float32([self.frame]), reward, terminated, truncated, {}


def compute_naive_transitions(episode, stack_size, n_step):
    """Yield each (stack, action, reward, discount, next stack) of a `LoggingEnv` episode."""
    frames = episode["frames"][:1] * (stack_size - 1) + episode["frames"]
    for time, (action, _, _) in enumerate(episode["steps"]):
        _, rewards, terminations = zip(*episode["steps"][time : time + n_step], strict=True)
        reward_sum = sum(reward * 0.5**offset for offset, reward in enumerate(rewards))
        discount = 0 if terminations[-1] else 0.5 ** len(rewards)
        next_stack = frames[time + len(rewards) :][:stack_size]
        yield frames[time:][:stack_size], action, reward_sum, discount, next_stack


def index_by_newest_frame(transitions):
    return {transition[0][-1]: transition for transition in transitions}


@given(
    env_count=st.integers(1, 3),
    segment_length=st.integers(1, 7),
    stack_size=st.integers(1, 4),
    n_step=st.integers(1, 5),
    segment_capacity=st.sampled_from([1, 2, 3, 100]),
    seed=st.integers(0, 1000),
)
def test_collector_with_any_sizes_gives_the_transitions_of_a_naive_version(
    env_count, segment_length, stack_size, n_step, segment_capacity, seed
):
    segment_count = 8
    envs = [LoggingEnv(env_index) for env_index in range(env_count)]
    plan = create_simple_plan(
        lambda: LoggingEnv(9),
        seed=seed,
        env__stack=stack_size,
        algorithm__n_step=n_step,
        actors__envs=env_count,
        actors__segment=segment_length,
        replay__capacity=segment_capacity * env_count * segment_length,
        replay__ratio=None,
    )
    plan.config.env.id = lambda slot: envs[slot]
    actor = create_actor(plan)
    shard = ReplayShard(plan, 0)
    messages = [actor.collect_segment(0) for _ in range(segment_count)]
    assert all(shard.insert(message) for message in messages)
    expected = index_by_newest_frame(
        transition
        for env in envs
        for episode in env.episodes
        for transition in compute_naive_transitions(episode, stack_size, n_step)
    )
    assert actor.env_steps == len(expected)

    batch = read_all_transitions(shard, plan.spec)
    columns = [
        batch.observation["vector"][..., 0],
        batch.action[:, 0],
        batch.reward,
        batch.discount,
        batch.next_observation["vector"][..., 0],
    ]
    stored = index_by_newest_frame(zip(*(column.tolist() for column in columns), strict=True))
    assert len(stored) == len(batch.reward) == shard.transition_count
    assert stored == {frame: expected[frame] for frame in stored}
    sizes = [len(message.experience.frame_indices) for message in messages]
    nonempty_sizes = [size for size in sizes if size]
    assert shard.transition_count == sum(nonempty_sizes[-segment_capacity:])
    if segment_capacity >= segment_count:
        assert len(stored) >= len(expected) - env_count * n_step
