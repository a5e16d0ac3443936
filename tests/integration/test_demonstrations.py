"""Demonstrations are validated, learned from, stored for a resume, and recorded."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import qfleet
from qfleet.trainer.demonstration_loader import load_demonstrations
from qfleet_learner.learner import Learner
from tests.support.components import collect_first_sample, create_plan
from tests.support.envs import ScriptedEnv
from tests.support.hybrid_tasks import ToolChoice
from tests.support.runs import read_metric_lines, run_training

CODE = [2, 0, 3, 3, 1, 0, 2, 1, 1, 3]
EPISODE = {
    "observations": [[0], [1], [2], [3]],
    "actions": [0, 1, 1],
    "rewards": [1, 2, 4],
    "terminations": [False, False, False],
    "truncations": [False, False, True],
}


class CombinationLock(gymnasium.Env):
    """Only the actions in `CODE` earn a reward, so random ones need a million episodes."""

    observation_space = Discrete(len(CODE) + 1)
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        is_correct = action == CODE[self.position]
        self.position += int(is_correct)
        is_open = self.position == len(CODE)
        return self.position, float(is_open), is_open or not is_correct, False, {}


@pytest.mark.parametrize("preset", ["apex", "ppo"])
def test_one_demonstration_solves_a_lock_and_is_kept_for_a_resume(tmp_path, preset):
    is_last = np.arange(len(CODE)) == len(CODE) - 1
    episode = {"observations": np.arange(len(CODE) + 1), "actions": CODE, "rewards": is_last * 1.0}
    episode |= {"terminations": is_last, "truncations": is_last & False}
    settings = {"steps": 4000, "stop__return": 1, "eval__episodes": 1}
    run = run_training(tmp_path, CombinationLock, preset, demonstrations=[episode], **settings)
    assert run.status == "solved"
    stored = (tmp_path / "demonstrations.npz").read_bytes()
    resumed = run_training(tmp_path, CombinationLock, preset, steps=7000, eval__episodes=1)
    assert (resumed.eval_return, (tmp_path / "demonstrations.npz").read_bytes()) == (1, stored)
    assert preset == "apex" or "cloning_loss" in read_metric_lines(resumed)[-1]


def test_replay_batch_is_extended_with_n_step_transitions_and_keeps_its_priorities():
    settings = {"algorithm__gamma": 0.5, "algorithm__n_step": 2, "env__stack": 2}
    plan = create_plan(ScriptedEnv, demonstrations__ratio=0.5, **settings)
    plan.demonstrations = load_demonstrations(plan, [EPISODE, EPISODE]).to_arrays()
    learner = Learner(plan)
    batches = []
    update = learner.updater.update
    learner.updater.update = lambda batch: batches.append(batch) or update(batch)
    sample = collect_first_sample(plan)

    (priority_update,) = learner.learn_from_sample(sample, 0)

    assert len(priority_update.priorities) == len(sample.data.reward)
    batch = batches[0]
    assert len(batch.reward) == 128 + 64
    stacks = [half["vector"][:, :, 0] for half in (batch.observation, batch.next_observation)]
    rows = torch.cat([*stacks, batch.action, batch.reward[:, None], batch.discount[:, None]], 1)
    assert rows[128:].unique(dim=0).tolist() == [
        [0, 0, 1, 2, 0, 1 + 2 / 2, 0.25],
        [0, 1, 2, 3, 1, 2 + 4 / 2, 0.25],
        [1, 2, 2, 3, 1, 4, 0.5],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": [[0], [1], [2]]}, "observation has 3 entries, and the rewards imply 4"),
        ({"observations": [[0], [1], [2, 2], [3]]}, r"does not have shape \(1,\), at step 2"),
        ({"observations": [[0], [np.nan], [2], [3]]}, "NaN or infinity, at step 1"),
        ({"actions": [0, 1, 2]}, "the action is outside its space, at step 2"),
        ({"actions": [0, 0.5, 1]}, "the action is outside its space, at step 1"),
        ({"terminations": [True, False, False]}, "ends before its last step, at step 0"),
    ],
)
def test_mismatched_demonstration_raises_with_its_episode_and_step(tmp_path, change, message):
    with pytest.raises(qfleet.UsageError, match=f"demonstration episode 1: .*{message}"):
        run_training(tmp_path / "run", ScriptedEnv, demonstrations=[EPISODE, EPISODE | change])
    assert not (tmp_path / "run/run.json").exists()


def test_recorded_minari_dataset_of_hybrid_actions_trains_sac(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    run = run_training(tmp_path / "ppo", ToolChoice, "ppo", steps=2048)
    qfleet.evaluate(run, episodes=5, record="tools/ppo-v0")
    with pytest.raises(qfleet.UsageError, match="exists already"):
        qfleet.evaluate(run, episodes=5, record="tools/ppo-v0")

    for path in ("tools/ppo-v0", tmp_path / "datasets/tools/ppo-v0"):
        demonstrations = load_demonstrations(
            create_plan(ToolChoice, "sac", demonstrations__path=path)
        )
        assert demonstrations.valid.tolist() == [True, False] * 5
    policy = qfleet.load_policy(run)
    observations, masks = (demonstrations.frames[name][::2] for name in ("vector", "mask"))
    actions = policy.act(observations, masks[:, 0], policy.deterministic)
    assert policy.deterministic
    np.testing.assert_allclose(
        15 + 15 * demonstrations.action[::2, 1:], actions["force"], atol=1e-3
    )
    settings = {"steps": 1000, "demonstrations__path": "tools/ppo-v0"}
    assert run_training(tmp_path / "sac", ToolChoice, "sac", **settings).updates > 0
