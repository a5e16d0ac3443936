"""A run that is stopped and resumed equals one that was never stopped."""

import itertools
import math
import os
import random
import signal

import numpy as np
import pytest

import qfleet
from qfleet.runners.local import watchdog
from qfleet.runners.local.runner import LocalRunner
from qfleet.storage.run_directory import open_run_directory
from qfleet.system.signals import StoppedBySignal
from tests.support.components import create_plan, read_all_transitions
from tests.support.custom_algorithm import CUSTOM_ALGORITHM_NAME
from tests.support.envs import ScriptedEnv
from tests.support.runs import read_json, read_metric_lines, run_training
from tests.support.saved_state import (
    load_latest_checkpoint,
    read_files,
    read_learner_state,
    restore_shards,
)

SMALL_RUN = {"steps": 5000, "actors__envs": 4, "eval__episodes": 1}
PIXELS = {"env__kwargs": {"observation": "pixels"}, "env__resize": [32, 32], "env__stack": 3}
SETTINGS_BY_PRESET = {
    "apex": {"actors__count": 2, "replay__shards": 2, "replay__capacity": 700},
    "rainbow": {"env": "Acrobot-v1", "env__max_episode_steps": 90, "algorithm__atoms": 11},
    "dqn": {"env": "qfleet/Catch-v0", "replay__ratio": 1, "replay__capacity": 900} | PIXELS,
    "q-table": {"env": "Taxi-v4", "algorithm__double": True, "replay__ratio": None},
    "naf": {"env": "Pendulum-v1"},
    "ppo": {"env": "LunarLander-v3", "algorithm__rollout": 256, "actors__count": 2},
    "a3c": {"actors__count": 3},
    "r2d2": {"algorithm__sequence_length": 8, "algorithm__batch_size": 256, "env__stack": 2},
    "impala": {"network__recurrent": "lstm", "actors__count": 2},
    "sac": {"env": "Pendulum-v1", "replay__ratio": 4},
    "bootstrapped-dqn": {"replay__ratio": 4},
}


def train_until_signal(iteration_index, *arguments, **settings):
    """Call `run_training`, and send this process SIGTERM at the start of that iteration."""
    advance = LocalRunner.advance
    iteration_indices = itertools.count()

    def advance_and_signal(runner):
        if not runner.is_evaluating and next(iteration_indices) == iteration_index:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(runner)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StoppedBySignal, match="SIGTERM"):
        # On a busy machine the watchdog could interrupt the iteration, and the resume be inexact.
        patch.setattr(watchdog, "STOP_GRACE_SECONDS", math.inf)
        patch.setattr(LocalRunner, "advance", advance_and_signal)
        run_training(*arguments, **settings)


@pytest.mark.parametrize("preset", SETTINGS_BY_PRESET)
def test_resume_after_two_signals_gives_bit_identical_learner_state(tmp_path, preset):
    settings = SMALL_RUN | SETTINGS_BY_PRESET[preset] | {"preset": preset}
    run_training(tmp_path / "uninterrupted", **settings)
    for iteration_index in (2, 11):
        train_until_signal(iteration_index, tmp_path / "resumed", **settings)
        assert read_json(tmp_path / "resumed/summary.json")["status"] == "stopped"
    run_training(tmp_path / "resumed", **settings)
    assert read_learner_state(tmp_path / "resumed") == read_learner_state(
        tmp_path / "uninterrupted"
    )


@pytest.mark.needs("g++")
def test_resume_with_compiled_step_gives_bit_identical_learner_state(tmp_path):
    settings = {"network__hidden": [8], "network__activation": "tanh"}
    settings |= {"steps": 5000, "learner__compile_after": 2}
    run_training(tmp_path / "uninterrupted", **settings)
    train_until_signal(5, tmp_path / "resumed", **settings)
    assert load_latest_checkpoint(tmp_path / "resumed").counters.updates > 2
    run_training(tmp_path / "resumed", **settings)
    assert read_learner_state(tmp_path / "resumed") == read_learner_state(
        tmp_path / "uninterrupted"
    )


class NondeterministicEnv(ScriptedEnv):
    """Adds noise below 0.5 that no seed controls, so its state cannot be restored."""

    def __init__(self):
        super().__init__([1] * 1000)

    def get_observation(self):
        return np.float32([self.step_count + random.SystemRandom().random() / 2])


def test_resume_with_nondeterministic_environment_starts_new_episodes(tmp_path):
    train_until_signal(5, tmp_path, NondeterministicEnv, **SMALL_RUN)
    run_training(tmp_path, NondeterministicEnv, **SMALL_RUN)

    plan = create_plan(NondeterministicEnv, **SMALL_RUN)
    (shard,) = restore_shards(tmp_path, plan)
    batch = read_all_transitions(shard, plan.spec)
    step_counts = batch.observation["vector"].astype(int)
    next_step_counts = batch.next_observation["vector"].astype(int)
    assert set((next_step_counts - step_counts).ravel()) <= {1, 2, 3}
    assert np.count_nonzero(step_counts == 0) >= 2 * SMALL_RUN["actors__envs"]


def test_resume_with_more_steps_slows_schedule_without_moving_it_backwards(tmp_path):
    def read_epsilon():
        return read_json(tmp_path / "status.json")["components"][0]["epsilon"]

    settings = {"env": lambda: ScriptedEnv(terminated=False), "preset": "dqn", "eval__max_steps": 1}
    settings |= {"exploration__end": 0.1, "exploration__fraction": 1, "replay__ratio": None}
    settings |= {"actors__envs": 1, "actors__segment": 499}
    train_until_signal(0, tmp_path, steps=1000, **settings)
    assert load_latest_checkpoint(tmp_path).counters.env_steps == 500
    train_until_signal(0, tmp_path, steps=10_000, **settings)
    assert read_epsilon() == pytest.approx(0.55)
    train_until_signal(0, tmp_path, steps=10_000, **settings)
    assert read_epsilon() == pytest.approx(0.55 - 0.45 * 499 / 9500)


def test_resume_of_complete_run_changes_nothing_until_it_has_more_steps(tmp_path):
    first = run_training(tmp_path, steps=3000)
    files = read_files(tmp_path)
    assert run_training(tmp_path, steps=3000) == first
    assert read_files(tmp_path) == files

    second = run_training(tmp_path, steps=6000, actors__count=2)

    assert second.updates > first.updates
    env_steps = [line["env_steps"] for line in read_metric_lines(second)]
    assert env_steps == sorted(env_steps)
    assert 6000 <= env_steps[-1] < 7000


@pytest.mark.parametrize(
    ("preset", "env", "name", "stored_value", "new_value"),
    [
        ("apex", "CartPole-v1", "gamma", 0.99, 0.5),
        ("q-table", "FrozenLake-v1", "double", False, True),
        ("q-sampling", "Pendulum-v1", "samples", 12, 6),
        ("q-sampling", "Pendulum-v1", "rounds", 2, 3),
        ("q-ascent", "Pendulum-v1", "starts", 5, 3),
    ],
)
def test_resume_with_changed_fixed_setting_is_refused_and_changes_no_file(
    tmp_path, preset, env, name, stored_value, new_value
):
    settings = {"actors__envs": 2, "eval__episodes": 1, "eval__max_steps": 5}
    run_training(tmp_path, env, preset, steps=200, **settings)
    files = read_files(tmp_path)
    assert {"config.yaml", "summary.json", "best.npz"} < {path.name for path in files}

    settings[f"algorithm__{name}"] = new_value
    message = rf"a change to algorithm\.{name} \(was {stored_value}\)\."
    with pytest.raises(qfleet.UsageError, match=message):
        run_training(tmp_path, env, preset, steps=400, **settings)

    assert read_files(tmp_path) == files


def test_resume_of_custom_algorithm_refuses_fixed_change_and_accepts_others(tmp_path):
    settings = {"algorithm__name": CUSTOM_ALGORITHM_NAME, "eval__episodes": 1}
    first = run_training(tmp_path, steps=600, **settings)
    files = read_files(tmp_path)
    with pytest.raises(qfleet.UsageError, match=r"algorithm\.head_count \(was 2\)"):
        run_training(tmp_path, steps=1500, algorithm__head_count=3, **settings)
    assert read_files(tmp_path) == files

    second = run_training(tmp_path, steps=1500, algorithm__bonus_scale=0.5, **settings)

    assert second.updates > first.updates
    assert open_run_directory(second).read_config().algorithm.bonus_scale == 0.5
