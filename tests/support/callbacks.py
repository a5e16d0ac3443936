"""Callbacks, and an environment for them to control."""

import json
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import qfleet


class RecordingCallback(qfleet.Callback):
    """Keeps each hook's name and argument in `events`."""

    def __init__(self):
        self.events = []

    def list_arguments(self, hook_name):
        return [argument for name, argument in self.events if name == hook_name]

    def on_start(self, run):
        self.events.append(("start", run))

    def on_metrics(self, run, metrics):
        self.events.append(("metrics", metrics))

    def on_evaluation(self, run, evaluation):
        self.events.append(("evaluation", evaluation))

    def on_checkpoint(self, run, path):
        self.events.append(("checkpoint", path))

    def on_end(self, run, summary):
        self.events.append(("end", summary))


class SummaryWriter(qfleet.Callback):
    """Writes the summary to `path`."""

    def __init__(self, path, api_key=None):
        self.path = Path(path)

    def on_end(self, run, summary):
        self.path.write_text(json.dumps(summary))


class LevelEnv(gymnasium.Env):
    """Has one step, whose reward is its level. The file `crash_path`, if it appears, fails it."""

    observation_space = Box(0, 1e6, (1,))
    action_space = Discrete(2)

    def __init__(self, crash_path=None):
        self.level = 0
        self.crash_path = crash_path and Path(crash_path)

    def raise_level(self, amount):
        self.level += amount

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.level]), {}

    def step(self, action):
        if self.crash_path and self.crash_path.exists():
            self.crash_path.unlink()
            raise RuntimeError("simulator crashed")
        return np.float32([self.level]), self.level, True, False, {}


def create_vector_level_env(num_envs, crash_path=None):
    return gymnasium.vector.SyncVectorEnv([lambda: LevelEnv(crash_path)] * num_envs)
