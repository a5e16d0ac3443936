"""Runs that commit 51d11bb wrote must keep opening, acting and resuming.

`expected.jsonl` in a stored run holds one observation per line, with the action and the value that
the writing commit computed for it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qfleet

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
ALL_RUNS = sorted(path.name for path in STORED_DIRECTORY.glob("format-*"))
RUNS_WITH_OUTPUTS = sorted(path.parent.name for path in STORED_DIRECTORY.glob("*/expected.jsonl"))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", RUNS_WITH_OUTPUTS)
def test_load_policy_on_stored_run_returns_recorded_actions_and_values(name):
    policy = qfleet.load_policy(STORED_DIRECTORY / name)
    steps = read_json_lines(STORED_DIRECTORY / name / "expected.jsonl")
    assert len(steps) == 20
    for step in steps:
        if step["episode_start"]:
            policy.reset()
        assert policy.value(step["observation"]) == pytest.approx(step["value"], rel=1e-4, abs=1e-6)
        np.testing.assert_allclose(policy.act(step["observation"]), step["action"], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "expected_value"), [("format-1", 2.100088), ("format-1-replay", 3.198209)]
)
def test_load_policy_on_stored_cartpole_run_returns_recorded_value(name, expected_value):
    policy = qfleet.load_policy(STORED_DIRECTORY / name)
    assert policy.value([0, 0, 0.1, 0.5]) == pytest.approx(expected_value, rel=1e-4)


@pytest.mark.parametrize("name", ALL_RUNS)
def test_train_on_stored_run_resumes_and_keeps_its_metrics_and_replay(tmp_path, name):
    shutil.copytree(STORED_DIRECTORY / name, tmp_path, dirs_exist_ok=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    stored_lines = read_json_lines(tmp_path / "metrics.jsonl")

    overrides = {"steps": summary["env_steps"] + 1000}
    run = qfleet.train(tmp_path / "config.yaml", overrides, tmp_path, quiet=True)

    assert run.updates > summary["updates"]
    assert run.eval_episodes >= 2  # It has a new score, because format 1's is biased.
    lines = read_json_lines(tmp_path / "metrics.jsonl")
    assert lines[: len(stored_lines)] == stored_lines
    if (STORED_DIRECTORY / name / "replay").exists():
        first_resumed_line = lines[len(stored_lines)]
        assert first_resumed_line["replay_rows"] >= 0.8 * stored_lines[-1]["replay_rows"]
