"""Local runs on users' own environments: factories, wrappers, spaces and `info`."""

import gymnasium
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.vector import SyncVectorEnv

import qfleet
from tests.support.business_tasks import Auction
from tests.support.components import create_plan
from tests.support.envs import ConstantEnv, ScriptedEnv
from tests.support.runs import read_metric_lines, run_training


def test_policy_trained_on_unsorted_dict_space_sorts_observation_keys(tmp_path):
    space = Dict([(key, Box(0, 9, ())) for key in "ba"])
    run = run_training(tmp_path, lambda: ConstantEnv(space), steps=600, env__max_episode_steps=5)
    inputs, _ = qfleet.load_policy(run).preprocess_observation({"b": 2, "a": 1})
    assert inputs["vector"].tolist() == [[[1, 2]]]


def test_factory_with_slot_parameter_gets_a_distinct_slot_for_each_open_instance(tmp_path):
    open_slots = set()
    used_slots = set()

    class SlotEnv(ScriptedEnv):
        def __init__(self, slot):
            super().__init__()
            assert slot not in open_slots
            self.slot = slot
            open_slots.add(slot)
            used_slots.add(slot)

        def close(self):
            open_slots.remove(self.slot)

    run_training(tmp_path, SlotEnv, steps=300, actors__count=2, actors__envs=3, eval__episodes=2)
    assert open_slots == set()
    assert used_slots == set(range(8))


@pytest.mark.parametrize(
    ("factory", "expected_env_count"),
    [
        (lambda: SyncVectorEnv([Auction] * 3), 3),
        (lambda: SyncVectorEnv([Auction]), 1),
        (lambda num_envs: SyncVectorEnv([Auction] * num_envs), 16),
    ],
)
def test_factory_of_masked_vector_env_trains_without_illegal_actions(
    tmp_path, factory, expected_env_count
):
    plan = create_plan(factory)
    assert plan.env_count == expected_env_count
    assert plan.spec.has_action_mask
    run = run_training(tmp_path, factory, steps=2000)
    assert run.status == "finished"
    assert run.restarts == 0  # `Auction` raises on an illegal action.
    # A replay ratio of 8 and a batch size of 128 give one update for every 16 steps.
    assert run.updates == pytest.approx(run.env_steps / 16, rel=0.3)


def test_train_with_wrappers_and_eval_kwargs_applies_both(tmp_path):
    def wrapper(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: min(reward, 4))

    settings = {"env__kwargs": {"rewards": [9]}, "eval__kwargs": {"rewards": [9, 2]}}
    run = run_training(tmp_path, ScriptedEnv, steps=1000, env__wrappers=[wrapper], **settings)
    assert read_metric_lines(run)[-1]["train_return"] == 4
    assert run.eval_return == 6


def test_train_with_numeric_info_reports_it_as_metrics(tmp_path):
    lines = read_metric_lines(run_training(tmp_path, "qfleet/Catch-v0", "catch/q-table"))
    assert lines[-1]["info.caught"] == pytest.approx((lines[-1]["train_return"] + 1) / 2)
    assert [line["eval_info.caught"] for line in lines if "eval_return" in line][-1] == 1
