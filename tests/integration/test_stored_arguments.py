"""A stored run reproduces its environment, or says why it cannot, and stores no credential."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import yaml

import qfleet
from qfleet.evaluation.evaluate import evaluate
from qfleet.report.builder import write_report
from qfleet.runners.local.runner import LocalRunner
from tests.support.edge_envs import AuthenticatedEnv, BonusEnv
from tests.support.runs import STORED_DIRECTORY, run_cli, run_training


def sum_weighted_prices(bonus):
    return float((bonus["prices"] * 2).sum() + bonus["fees"][1])


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_large_typed_arguments_reach_eval_and_resume_from_stored_config(tmp_path):
    bonus = {"prices": np.full(200_000, 0.25, np.float32), "fees": {1: 3}}
    kwargs = {"bonus": bonus, "compute_bonus": sum_weighted_prices}
    run = run_training(tmp_path / "a", BonusEnv, steps=600, env__kwargs=kwargs)
    assert run.eval_return == evaluate(run, 2, 0, None)["mean_return"] == 1_000_030
    assert qfleet.load_policy(run).act([0.5]) in (0, 1)
    for name in ("a", "b"):
        copy = qfleet.train(run.path / "config.yaml", {"steps": 1200}, tmp_path / name, quiet=True)
        assert copy.env_steps >= 1200
        assert evaluate(copy, 2, 0, None)["mean_return"] == 1_000_030


@pytest.mark.parametrize(
    "create_factory",
    [lambda bonus: lambda: BonusEnv(bonus), lambda bonus: partial(BonusEnv, bonus)],
)
def test_unstored_factory_resumes_only_unchanged_and_eval_needs_override(tmp_path, create_factory):
    run = run_training(tmp_path, create_factory(1), steps=600)
    files = read_all_files(tmp_path)
    for steps in (600, 1200):
        with pytest.raises(qfleet.UsageError, match=r"cannot resume with a change to env\.id"):
            run_training(tmp_path, create_factory(2), steps=steps)
    assert read_all_files(tmp_path) == files
    assert run_training(tmp_path, create_factory(1), steps=1200).env_steps >= 1200
    with pytest.raises(qfleet.UsageError, match=r"env\.id was a Python object"):
        evaluate(run, 2, 0, None)
    overrides = {"env.id": "tests.support.edge_envs:BonusEnv", "env.kwargs.bonus": 4}
    assert evaluate(run, 2, 0, None, overrides)["mean_return"] == 40


def test_resume_whose_workers_fail_to_start_writes_nothing(tmp_path, monkeypatch):
    run_training(tmp_path, steps=600)
    files = read_all_files(tmp_path)

    def fail_to_start(runner, stop_request):
        raise qfleet.RunError("no start")

    monkeypatch.setattr(LocalRunner, "start", fail_to_start)
    with pytest.raises(qfleet.RunError, match="no start"):
        run_training(tmp_path, steps=1200, algorithm__lr=0.5)
    assert read_all_files(tmp_path) == files


@pytest.mark.parametrize("runner", ["local", "ray"])
def test_credentials_reach_no_file_or_output_and_may_be_rotated(tmp_path, monkeypatch, runner):
    def train_with_token(token, steps):
        return run_cli(
            "train",
            "apex",
            "env.id=tests.support.edge_envs:AuthenticatedEnv",
            f"env.kwargs.access_token={token}",
            "env.kwargs.url=sim://me:hunter2@localhost/a",
            f"runner={runner}",
            f"steps={steps}",
            "--out",
            tmp_path / "run",
        )

    monkeypatch.setenv("SIMULATOR_TOKEN", "valid-hunter3")
    results = [
        train_with_token("valid-hunter1", 600),
        train_with_token("expired-hunter4", 3000),
        train_with_token("${env:SIMULATOR_TOKEN}", 3000),
        run_cli("eval", tmp_path / "run"),
        run_cli("eval", tmp_path / "run", "env.kwargs.url=sim://me:hunter5@localhost/a"),
        run_cli("report", tmp_path / "run", "--out", tmp_path / "report.html"),
    ]
    assert [result.returncode for result in results] == [0, 2, 0, 2, 0, 0]
    assert "<redacted> was rejected" in results[1].stderr
    assert "env.kwargs.url has a credential" in results[3].stderr
    assert not any("hunter" in result.stdout + result.stderr for result in results)
    assert not any(b"hunter" in content for content in read_all_files(tmp_path).values())


def test_format_1_run_with_credential_evaluates_and_resumes_without_showing_it(tmp_path):
    kwargs = {"access_token": "valid-hunter1"}
    run = run_training(tmp_path / "run", AuthenticatedEnv, steps=600, env__kwargs=kwargs)
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config["env"]["kwargs"] = kwargs
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    header = json.loads((run.path / "run.json").read_text())
    (run.path / "run.json").write_text(json.dumps(header | {"format": 1}))

    assert len(evaluate(run, 2, 0, None)["returns"]) == 2
    write_report([run], tmp_path / "report.html")
    assert "hunter" not in (tmp_path / "report.html").read_text()
    kwargs = {"access_token": "valid-hunter2"}
    assert run_training(run.path, AuthenticatedEnv, steps=1200, env__kwargs=kwargs).updates
    assert "hunter" not in (run.path / "config.yaml").read_text()


def test_format_1_run_with_config_over_size_limit_opens(tmp_path):
    path = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "run") / "config.yaml"
    config = yaml.safe_load(path.read_text())
    config["eval"]["kwargs"] = {"text": "x" * 1_100_000}
    path.write_text(yaml.safe_dump(config))
    expected_version = qfleet.load_policy(STORED_DIRECTORY / "format-1").version
    assert qfleet.load_policy(path.parent).version == expected_version
