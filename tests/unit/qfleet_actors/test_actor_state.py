"""The policy state that an actor carries, and the actor's stored form."""

import json

import numpy as np
import pytest

from qfleet.config.loader import load_config
from qfleet.trainer.planner import prepare_run
from qfleet_core.algorithm_settings import A2CSettings
from qfleet_core.algorithms.a2c import A2CUpdater
from qfleet_core.algorithms.base import Adder, Algorithm, Policy, PolicyOutput
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.utils.serialization import strip_prefix
from tests.support.components import create_actor, create_plan
from tests.support.envs import ScriptedEnv
from tests.support.runs import STORED_DIRECTORY
from tests.support.stored_files import describe_arrays, read_stored_arrays

COMMON_KEYS = {
    "envs",
    "layout",
    "policy.rng",
    "recorder.age",
    "recorder.reward",
    "recorder.real",
    "recorder.terminal",
    "recorder.last",
    "recorder.fresh",
    "recorder.ended",
    "recorder.returns",
    "recorder.time",
    "recorder.notes.action",
}
JSON_KEYS = {"envs", "layout", "policy.rng"}
# By stored run: its other keys, and its keys for policy attributes that are not state.
STORED_KEYS = {
    "format-1-q-network-categorical-noisy": (
        {"policy.noise", "recorder.frames.vector", "recorder.notes.q"},
        set(),
    ),
    "format-1-q-table": ({"recorder.frames.index", "recorder.notes.q"}, {"policy.noise"}),
    "format-1-naf": (
        {"recorder.frames.vector", "recorder.notes.taken", "recorder.notes.best"},
        {"policy.trust", "policy.offset"},
    ),
    "format-1-actor-critic-image": (
        {"recorder.frames.image0", "recorder.notes.parameters", "recorder.notes.value"},
        set(),
    ),
}


class StepCountAdder(Adder):
    def build_experience(self, trajectory, weights_version):
        return trajectory.extras["step_count"].T.tolist()


class StepCountPolicy(Policy):
    """Its state, which it also reports as an extra, is the number of steps in each episode."""

    default_adder = StepCountAdder

    def create_initial_state(self, env_count):
        return {"step_count": np.full(env_count, -1)}

    def reset_state(self, state, episode_start):
        return {"step_count": np.where(episode_start, 0, state["step_count"])}

    def act(self, observation, state):
        step_count = state["step_count"]
        return PolicyOutput(step_count[:, None] % 2, state, {"step_count": step_count + 1})


STEP_COUNT_ALGORITHM = Algorithm(ActorCritic, StepCountPolicy, A2CUpdater, A2CSettings)


def create_step_count_actor(env_count=2):
    """Return an actor with segments of 5 steps. Environment i has episodes of 2 + i steps."""
    plan = create_plan(
        lambda slot: ScriptedEnv([1] * (2 + slot)),
        algorithm__name=f"{__name__}:STEP_COUNT_ALGORITHM",
        algorithm__rollout=5 * env_count,
        actors__envs=env_count,
    )
    return create_actor(plan)


def test_policy_state_is_carried_across_segments_and_reset_for_each_episode():
    actor = create_step_count_actor()
    # An episode's final observation has a time step too.
    assert actor.collect_segment(0).experience == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    assert actor.collect_segment(0).experience == [[2, 0, 1, 2, 0], [1, 2, 3, 0, 1]]


def test_policy_state_in_state_dict_is_restored_in_a_new_actor():
    actor = create_step_count_actor()
    actor.collect_segment(0)
    state = actor.state_dict()
    assert state["policy.step_count"].tolist() == [2, 1]
    restored = create_step_count_actor()
    restored.load_state_dict(state)
    assert restored.collect_segment(0).experience == [[2, 0, 1, 2, 0], [1, 2, 3, 0, 1]]


def test_load_state_dict_with_other_environment_count_starts_new_episodes():
    actor = create_step_count_actor()
    actor.collect_segment(0)
    restored = create_step_count_actor(env_count=1)
    restored.load_state_dict(actor.state_dict())
    assert restored.collect_segment(0).experience == [[0, 1, 2, 0, 1]]


def test_load_state_dict_from_before_the_first_step_gives_the_first_segment():
    restored = create_step_count_actor()
    restored.load_state_dict(create_step_count_actor().state_dict())
    assert restored.collect_segment(0).experience == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]


def load_stored_actor_state(run_name):
    """Return a new actor of a stored run, and the actor state in the run's checkpoint."""
    actor = create_actor(prepare_run(load_config(STORED_DIRECTORY / run_name / "config.yaml")))
    return actor, strip_prefix("local.actor0.", read_stored_arrays(run_name, "checkpoints/*.npz"))


@pytest.mark.parametrize("run_name", STORED_KEYS)
def test_state_dict_after_a_segment_has_the_keys_and_shapes_of_format_1(run_name):
    own_keys, unused_keys = STORED_KEYS[run_name]
    actor, stored = load_stored_actor_state(run_name)
    actor.collect_segment(0)
    state = actor.state_dict()
    assert state.keys() == COMMON_KEYS | own_keys
    assert stored.keys() == COMMON_KEYS | own_keys | unused_keys
    array_keys = state.keys() - JSON_KEYS
    expected = describe_arrays({key: stored[key] for key in array_keys})
    assert describe_arrays({key: state[key] for key in array_keys}) == expected


@pytest.mark.parametrize("run_name", STORED_KEYS)
def test_load_state_dict_of_stored_run_restores_every_entry(run_name):
    actor, stored = load_stored_actor_state(run_name)
    actor.load_state_dict(stored)
    state = actor.state_dict()
    assert state.keys() == COMMON_KEYS | STORED_KEYS[run_name][0]
    for key in JSON_KEYS:
        assert json.loads(state.pop(key).tobytes()) == json.loads(stored[key].tobytes())
    for key, array in state.items():
        np.testing.assert_array_equal(array, stored[key], strict=True, err_msg=key)
