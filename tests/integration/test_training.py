"""Whole runs on the local runner."""

import random
import socket
from collections import Counter

import numpy as np
import pytest
import yaml
from gymnasium.spaces import Box

import qfleet
from qfleet.storage.backend import StorageBackend
from qfleet.storage.run_directory import open_run_directory
from tests.support.envs import ConstantEnv, ScriptedEnv
from tests.support.runs import STORED_DIRECTORY, read_json, read_metric_lines, run_training
from tests.support.saved_state import load_latest_checkpoint, read_archive


@pytest.mark.parametrize("preset", ["apex", "rainbow", "ppo", "a3c"])
def test_train_with_same_seed_repeats_exactly_and_with_other_seed_differs(tmp_path, preset):
    def train_with_seed(name, seed):
        run = run_training(tmp_path / name, preset=preset, seed=seed, steps=6000, actors__count=2)
        weights = load_latest_checkpoint(run).state.learner.weights.values.tobytes()
        return (run.env_steps, run.updates, run.eval_return), weights

    counters, weights = train_with_seed("first", 3)
    assert train_with_seed("second", 3) == (counters, weights)
    assert train_with_seed("third", 4)[1] != weights


class GlobalRandomEnv(ScriptedEnv):
    """Draws its reward from the global generators instead of `np_random`."""

    def step(self, action):
        return self.get_observation(), np.random.random() + random.random(), True, False, {}


def test_train_with_environment_that_uses_global_generators_repeats(tmp_path):
    first = run_training(tmp_path / "first", GlobalRandomEnv, steps=600)
    np.random.random()
    random.random()
    second = run_training(tmp_path / "second", GlobalRandomEnv, steps=600)
    assert second.eval_return == first.eval_return > 0


def test_train_to_step_limit_writes_documented_files(tmp_path):
    run = run_training(tmp_path, steps=8000, checkpoint__seconds=1e-6, checkpoint__keep=2)
    summary = read_json(tmp_path / "summary.json")
    assert summary["status"] == "finished"
    assert summary["restarts"] == 0
    assert 8000 <= summary["env_steps"] < 8000 + 16 * 32
    assert summary["updates"] == run.updates == pytest.approx(run.env_steps * 8 / 128, abs=32)
    lines = read_metric_lines(run)
    assert all({"seconds", "env_steps", "updates"} <= line.keys() for line in lines)
    low, high = summary["eval_interval"]
    assert low < summary["eval_return"] == run.eval_return < high
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["replay"]["shards"] == 1
    assert read_json(tmp_path / "run.json")["format"] == 2
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize(
    ("run_name", "stateless_names"),
    [
        ("format-1-replay", ["noise"]),
        ("format-1-actor-critic-gaussian", []),
        ("format-1-naf", ["trust", "offset"]),
        ("format-1-q-table", ["noise"]),
    ],
)
def test_train_with_config_of_stored_run_writes_its_checkpoint_keys_and_manifest(
    tmp_path, run_name, stateless_names
):
    """The stored runs also have `stateless_names`: arrays that no later step of a policy reads."""
    stored_run = STORED_DIRECTORY / run_name
    qfleet.train(stored_run / "config.yaml", {"steps": 1500}, tmp_path, quiet=True)
    stored_keys = read_archive(max(stored_run.glob("checkpoints/*"))).keys()
    keys = read_archive(max(tmp_path.glob("checkpoints/*"))).keys()
    assert keys - stored_keys == {"manifest"}
    assert stored_keys - keys == {f"local.actor0.policy.{name}" for name in stateless_names}


def test_train_with_automatic_resets_counts_only_real_steps(tmp_path):
    step_counts = Counter()

    class CountingEnv(ScriptedEnv):
        def step(self, action):
            step_counts[self] += 1
            return super().step(action)

    settings = {"steps": 1000, "actors__envs": 1, "eval__episodes": 1, "eval__every": 10**6}
    run = run_training(tmp_path, CountingEnv, **settings)
    assert max(step_counts.values()) == run.env_steps


def test_train_with_equal_evaluations_keeps_latest_weights_as_best(tmp_path):
    run = run_training(tmp_path, ScriptedEnv, steps=4000, eval__every=1000)
    returns = [line["eval_return"] for line in read_metric_lines(run) if "eval_return" in line]
    assert returns == [3] * len(returns)
    assert len(returns) > 1
    assert open_run_directory(run).checkpoints.load_best_weights().weights.version == run.updates


def test_train_with_default_eval_interval_evaluates_less_often_over_time(tmp_path):
    run = run_training(tmp_path, lambda: ScriptedEnv([0] * 400), "a2c", steps=60_000)
    env_steps = [line["env_steps"] for line in read_metric_lines(run) if "eval_return" in line]
    # An evaluation takes 4,000 steps, so the interval is √(4,000 × steps), and at least 5,000.
    expected = [5_000, 10_000, 16_300, 24_400, 34_300, 46_000, 60_000]
    assert env_steps[:7] == pytest.approx(expected, rel=0.06)


def test_train_with_batch_larger_than_shard_keeps_updating(tmp_path):
    settings = {"replay__capacity": 64, "replay__shards": 2, "algorithm__batch_size": 64}
    run = run_training(tmp_path, steps=1000, actors__envs=1, **settings)
    assert run.status == "finished"
    assert run.updates > 100


def test_train_with_fewer_steps_than_rollout_learns_from_shortest_rollout(tmp_path):
    settings = {"steps": 100, "actors__count": 2, "algorithm__kl_stop": None}
    run = run_training(tmp_path, preset="ppo", **settings)
    # Each of 32 environments takes 32 steps. Resets within the rollout are not counted.
    assert 0.9 * 1024 < run.env_steps <= 1024
    assert run.updates == 8 * 4  # Eight epochs, each of 1,024 / 256 minibatches.


@pytest.mark.parametrize(
    ("texts_by_name", "message"),
    [
        ({"config.yaml": "mine"}, "contains other files"),
        ({"config.yaml": "mine", "run.json": "{}"}, "contains other files"),
        ({"config.yaml": "mine", "run.json": '{"format": 3}'}, "has format 3"),
    ],
    ids=["no_run_file", "empty_run_file", "newer_format"],
)
def test_train_in_directory_with_other_files_is_refused_and_changes_nothing(
    tmp_path, texts_by_name, message
):
    for name, text in texts_by_name.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(qfleet.UsageError, match=message):
        run_training(tmp_path, steps=600)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == texts_by_name


def test_load_policy_on_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 3}')
    with pytest.raises(qfleet.UsageError, match="has format 3"):
        qfleet.load_policy(tmp_path)


def test_train_in_locked_directory_is_refused(tmp_path):
    lock = StorageBackend(tmp_path).acquire_lock()
    with lock, pytest.raises(qfleet.UsageError, match="another qfleet is training"):
        run_training(tmp_path)


def test_train_with_metrics_port_in_use_names_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with pytest.raises(qfleet.UsageError, match=f"metrics.port {port} .* already in use"):
            run_training(tmp_path, metrics__port=port)


@pytest.mark.parametrize(("support", "is_clipped"), [([-10, 10], True), (None, False)])
def test_train_c51_clips_returns_and_warns_only_with_explicit_support(
    tmp_path, support, is_clipped
):
    settings = {"env__max_episode_steps": 5, "algorithm__support": support}
    run = run_training(tmp_path, ConstantEnv, "c51", steps=25_000, **settings)
    assert any("clips the returns" in warning for warning in run.warnings) == is_clipped
    assert (qfleet.load_policy(run).value(0) <= 10) == is_clipped


def test_load_policy_after_training_with_frame_stack_stacks_observations(tmp_path):
    policy = qfleet.load_policy(run_training(tmp_path, ScriptedEnv, steps=600, env__stack=3))

    def get_stack(observation):
        inputs, _ = policy.preprocess_observation(observation)
        return inputs["vector"].ravel().tolist()

    policy.act([5.0])
    policy.act([6.0])
    assert get_stack([7.0]) == [5, 6, 7]
    policy.reset()
    assert get_stack([7.0]) == [7, 7, 7]
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        policy.act([1.0, 2.0])


def test_load_policy_after_training_with_box_actions_acts_within_bounds(tmp_path):
    space = Box(np.float32([10, -3]), np.float32([20, -2]))
    settings = {"steps": 600, "env__max_episode_steps": 5}
    run = run_training(tmp_path, lambda: ConstantEnv(action_space=space), "naf", **settings)
    policy = qfleet.load_policy(run)
    assert space.contains(policy.act(0))
    assert policy.act([0, 0, 0]).shape == (3, 2)
