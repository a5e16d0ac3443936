"""Action masks, from a `BatchedEnv` to the actions that it receives."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete

from qfleet_core.errors import RunError
from tests.support.components import create_actor, create_plan
from tests.support.controlled_envs import MaskedEnv
from tests.support.envs import ConstantEnv
from tests.support.evaluators import create_evaluator


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("dqn", {}), ("rainbow", {}), ("q-table", {"exploration__kind": "boltzmann"}), ("ppo", {})],
)
def test_masked_action_of_wrapped_environment_is_never_taken(preset, settings):
    plan = create_plan(lambda: gymnasium.Wrapper(MaskedEnv()), preset, **settings)
    actor = create_actor(plan)
    actor.collect_segment(0)
    actions = np.concatenate([env.unwrapped.received_actions for env in actor.envs.envs])
    assert set(actions.tolist()) == {0, 2}

    evaluator = create_evaluator(plan)
    evaluation_env = evaluator.envs.envs[0].unwrapped
    evaluation_env.mask = (0, 1, 1)
    evaluator.reset_envs()
    evaluator.step_envs()
    assert evaluation_env.received_actions == [1]


def test_action_mask_without_legal_action_during_an_episode_raises():
    actor = create_actor(create_plan(MaskedEnv, "ppo", actors__envs=1))
    with pytest.raises(RunError, match="allows no action, but the episode has not ended"):
        actor.collect_segment(0)


@pytest.mark.parametrize("preset", ["apex", "ppo"])
def test_multi_discrete_action_has_a_range_and_a_mask_for_each_head(preset):
    class TwoHeadEnv(ConstantEnv):
        def action_masks(self):
            return np.int8([1, 0]), np.int8([0, 1, 1, 1])

    action_space = MultiDiscrete([2, 4], start=[5, -1])
    actor = create_actor(create_plan(lambda: TwoHeadEnv(action_space=action_space), preset))
    actor.collect_segment(0)
    actions = actor.envs.envs[0].unwrapped.received_actions
    assert set(map(tuple, actions)) == {(5, 0), (5, 1), (5, 2)}
