"""Gymnasium's own environments pass `qfleet check` and train."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete

from qfleet.config.loader import load_config
from qfleet.storage.run_directory import open_run_directory
from qfleet.trainer import dry_run
from tests.support.runs import read_metric_lines, run_training

FAMILIES = ("classic_control", "toy_text", "box2d")
ENV_IDS = [
    env_id
    for env_id, spec in gymnasium.registry.items()
    if any(f"gymnasium.envs.{family}" in str(spec.entry_point) for family in FAMILIES)
]
STEP_COUNT = 128


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_check_and_train_on_gymnasium_environment_succeed(tmp_path, monkeypatch, env_id):
    monkeypatch.setattr(dry_run, "PROFILE_SECONDS", 0.3)
    preset = "apex" if isinstance(gymnasium.make(env_id).action_space, Discrete) else "ppo"
    assert dry_run.check_config(load_config(preset, {"env.id": env_id})).problems == []

    settings = {"actors__envs": 2, "eval__episodes": 1, "eval__max_steps": 20, "steps": STEP_COUNT}
    if preset == "ppo":
        settings |= {"algorithm__rollout": 64, "algorithm__epochs": 1}
    run = run_training(tmp_path, env_id, preset, **settings)

    assert run.status == "finished"
    assert run.restarts == 0
    assert run.env_steps >= STEP_COUNT
    assert np.isfinite(run.eval_return)
    assert np.isfinite(read_metric_lines(run)[-1]["loss"])
    learner = open_run_directory(run).checkpoints.load_latest_checkpoint().state.learner
    assert learner.weights.version == run.updates > 0
    assert np.isfinite(learner.weights.values).all()
