"""Every generated environment that passes `check` trains, evaluates, loads and exports."""

import math
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import qfleet
from qfleet.config.loader import load_config
from qfleet.evaluation.evaluate import evaluate
from qfleet.inference.onnx_export import export_onnx
from qfleet.trainer import dry_run

EPISODE_LENGTH = 6
SCALAR_TYPES = [
    lambda value: value,
    np.float32,
    np.asarray,
    lambda value: np.array([value]),
    lambda value: torch.tensor(value),
]
WRAPPERS = [
    "gymnasium.wrappers:RecordEpisodeStatistics",
    "gymnasium.wrappers:NormalizeReward",
    {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 4}},
]


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def generate_observation_space(rng, depth=0):
    leaves = [
        spaces.Box(-5, 5, (3,), choose_item(rng, [np.float16, np.float32, np.float64, np.int8])),
        spaces.Box(10**9, 10**9 + 50, (2,), choose_item(rng, [np.float64, np.int64, np.uint32])),
        spaces.Box(-1, 1, (), np.float32),
        spaces.Box(0, 255, choose_item(rng, [(7, 7, 3), (2, 9, 9), (20, 20)]), np.uint8),
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.MultiBinary(3),
    ]
    if depth == 2 or rng.random() < 0.4 + 0.4 * depth:
        return choose_item(rng, leaves)
    parts = [generate_observation_space(rng, depth + 1) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.5:
        return spaces.Tuple(parts)
    return spaces.Dict({f"part{index}": part for index, part in enumerate(parts)})


def generate_action_space(rng):
    return choose_item(
        rng,
        [
            spaces.Discrete(3, start=2),
            spaces.MultiDiscrete([2, 3], dtype=np.int32),
            spaces.MultiDiscrete([9, 8, 7]),
            spaces.MultiBinary(2),
            spaces.Box(-2, 3, (2,), choose_item(rng, [np.float32, np.float64])),
            spaces.Box(0, 1, (), np.float32),
        ],
    )


class GeneratedEnv(gymnasium.Env):
    """Has the spaces, mask and scalar types of `case`. It logs each step in `step_log`."""

    step_log: ClassVar = []

    def __init__(self, case):
        rng = np.random.default_rng(case)
        self.observation_space = generate_observation_space(rng)
        self.action_space = generate_action_space(rng)
        self.convert_reward = choose_item(rng, SCALAR_TYPES)
        self.convert_flag = choose_item(rng, SCALAR_TYPES)
        self.mask_source = None
        if isinstance(self.action_space, spaces.Discrete | spaces.MultiDiscrete):
            self.mask_source = choose_item(rng, [None, "info", "observation"])
            self.choice_counts = np.ravel(getattr(self.action_space, "nvec", 3))
        if self.mask_source == "observation":
            mask_space = spaces.MultiBinary(int(self.choice_counts.sum()))
            self.observation_space = spaces.Dict(
                rest=self.observation_space, action_mask=mask_space
            )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.episode = []
        self.step_log.append(self.episode)
        return self.draw_observation()

    def step(self, action):
        assert self.action_space.contains(action)
        assert type(action) is type(self.action_space.sample())
        if self.mask_source:
            choices = np.ravel(action - self.action_space.start)
            assert all(flags[choice] for flags, choice in zip(self.masks, choices, strict=True))
        self.episode.append((self.observation, self.info.get("action_mask"), np.copy(action)))
        reward = self.convert_reward(math.sin(np.sum(action) + self.np_random.random()))
        observation, info = self.draw_observation()
        terminated = self.convert_flag(len(self.episode) == EPISODE_LENGTH)
        return observation, reward, terminated, False, info

    def draw_observation(self):
        self.observation = self.observation_space.sample()
        self.info = {}
        if self.mask_source:
            self.masks = tuple(self.np_random.permutation(n) > 0 for n in self.choice_counts)
            if self.mask_source == "info":
                self.info = {"action_mask": self.masks}
            else:
                self.observation["action_mask"] = np.concatenate(self.masks).astype(np.int8)
        return self.observation, dict(self.info)


@pytest.mark.parametrize("case", range(14))
def test_generated_environment_trains_and_loaded_policy_acts_as_evaluated(
    tmp_path, monkeypatch, case
):
    rng = np.random.default_rng([case, 1])
    env = GeneratedEnv(case)
    is_continuous = isinstance(env.action_space, spaces.Box)
    # NormalizeReward fails on tensors, in a plain loop too.
    has_tensors = SCALAR_TYPES[-1] in (env.convert_reward, env.convert_flag)
    wrappers = [w for w in WRAPPERS if not (has_tensors and "NormalizeReward" in w)]
    preset = choose_item(rng, ["naf", "ppo"] if is_continuous else ["apex", "rainbow", "a2c"])
    overrides = {
        "env.id": GeneratedEnv,
        "env.kwargs.case": case,
        "env.wrappers": [wrapper for wrapper in wrappers if rng.random() < 0.3],
        "env.stack": choose_item(rng, [1, 1, 3]),
        "network.hidden": [16],
        "actors.envs": 4,
        "eval.episodes": 2,
        "steps": 300,
        "runner": "local",
        "metrics.port": None,
    }
    monkeypatch.setattr(dry_run, "PROFILE_STEPS", 50)
    monkeypatch.setattr("qfleet.trainer.selection.MAX_FINAL_EPISODES", 4)
    assert dry_run.check_config(load_config(preset, overrides)).problems == []

    run = qfleet.train(preset, overrides, tmp_path / "run", quiet=True)
    assert run.restarts == 0
    assert evaluate(run, 4, 0, None)["failed"] == 0
    evaluated_episodes = [episode for episode in GeneratedEnv.step_log if episode][-4:]
    GeneratedEnv.step_log.clear()

    policy = qfleet.load_policy(run)
    for episode in evaluated_episodes:
        policy.reset()
        for observation, mask, action in episode:
            assert policy.act(observation, mask) == pytest.approx(action, abs=1e-5)
    assert export_onnx(run, tmp_path / "policy.onnx")  # It compares the file with the policy.
