"""A run directory stays usable after a kill, a full disk or a NaN."""

import random
import resource
import subprocess

import numpy as np
import pytest

import qfleet
from tests.support.envs import NonFiniteEnv
from tests.support.fault_injection import kill_driver_repeatedly
from tests.support.runs import QFLEET_COMMAND, read_json, read_metric_lines, run_training
from tests.support.saved_state import load_latest_checkpoint, read_files

MAX_FILE_BYTES = 20_000


def test_resume_from_older_checkpoint_truncates_metrics_log_to_it(tmp_path):
    run_training(tmp_path, steps=6000, checkpoint__seconds=1e-6, checkpoint__keep=100)
    checkpoint_paths = sorted(tmp_path.glob("checkpoints/*"))
    for path in [*checkpoint_paths[4:], tmp_path / "summary.json"]:
        path.unlink()
    update_count = load_latest_checkpoint(tmp_path).counters.updates
    old_lines = read_metric_lines(tmp_path)
    kept_lines = [line for line in old_lines if line["updates"] <= update_count]
    assert 0 < len(kept_lines) < len(old_lines)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"seconds": 9')

    run_training(tmp_path, steps=6000)

    lines = read_metric_lines(tmp_path)
    assert lines[: len(kept_lines)] == kept_lines
    for key in ("seconds", "env_steps", "updates", "episodes"):
        values = [line[key] for line in lines]
        assert values == sorted(values)


def test_resume_with_truncated_newest_checkpoint_continues_from_previous_one(tmp_path, caplog):
    run_training(tmp_path, steps=3000, checkpoint__seconds=1e-6)
    *_, previous_path, newest_path = sorted(tmp_path.glob("checkpoints/*"))
    newest_path.write_bytes(newest_path.read_bytes()[:1000])

    with caplog.at_level("INFO", "qfleet"):
        run = run_training(tmp_path, steps=4000)

    assert f"{newest_path.name}, which is corrupt" in caplog.text
    assert f"resuming from step {int(previous_path.stem):,}" in caplog.text
    assert run.status == "finished"


def test_train_after_each_sigkill_resumes_from_newest_checkpoint(tmp_path):
    kill_driver_repeatedly(tmp_path / "run", kill_count=3, rng=random.Random(0))
    assert load_latest_checkpoint(tmp_path / "run").counters.updates > 0


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))


def test_train_when_writes_fail_keeps_saved_files_and_can_resume(tmp_path):
    first = run_training(tmp_path, steps=3000)
    saved_files = read_files(tmp_path, "*/*")
    arguments = ["apex", "env.id=CartPole-v1", "runner=local", "checkpoint.seconds=0.01"]
    command = [*QFLEET_COMMAND, "train", *arguments, "steps=30000", "--out", tmp_path]

    result = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)

    assert result.returncode == 1
    assert "could not write" in result.stdout
    assert "could not save" in result.stderr
    assert read_json(tmp_path / "status.json")["env_steps"] >= 30_000
    summary = read_json(tmp_path / "summary.json")
    assert (summary["env_steps"], summary["updates"]) == (first.env_steps, first.updates)
    assert any("not saved" in warning for warning in summary["warnings"])
    assert read_files(tmp_path, "*/*") == saved_files
    assert qfleet.load_policy(tmp_path).version == first.updates
    assert run_training(tmp_path, steps=4000).updates > first.updates


def test_train_with_nan_reward_fails_and_saves_finite_checkpoint(tmp_path):
    def create_env():
        return NonFiniteEnv("reward", at_step=200)

    with pytest.raises(qfleet.RunError, match="reward is nan in actor 0"):
        run_training(tmp_path, create_env, steps=20_000, eval__max_steps=5)

    assert read_json(tmp_path / "summary.json")["status"] == "failed"
    checkpoint = load_latest_checkpoint(tmp_path)
    assert checkpoint.counters.updates > 0
    for key, array in checkpoint.to_arrays().items():
        assert np.isfinite(array).all(), key
