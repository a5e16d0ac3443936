import errno
import os
from functools import partial

import pytest

from qfleet import RunError
from qfleet.control.file_channel import FileChannel
from qfleet.metrics.reporter import MetricsReporter, WarningLog
from qfleet.metrics.sink import MetricsLogSink
from qfleet.storage.run_directory import get_run_directory
from qfleet.system.signals import StopRequest
from qfleet.trainer import driver
from tests.support.components import create_plan
from tests.support.fake_runner import FakeRunner
from tests.support.runs import read_json, read_metric_lines


@pytest.fixture(autouse=True)
def publish_after_every_advance(monkeypatch):
    monkeypatch.setattr(driver, "PUBLISH_INTERVAL_SECONDS", 0)


@pytest.fixture
def directory(tmp_path):
    return get_run_directory(tmp_path)


def create_runner(steps=10_000, **settings):
    return FakeRunner(create_plan(steps=steps, **settings))


def run_driver(runner, directory):
    warning_log = WarningLog(directory.location)
    channels = [FileChannel(directory)]
    sinks = [MetricsLogSink(directory.metrics_log)]
    reporter = MetricsReporter(runner, sinks, channels, warning_log)
    instance = driver.Driver(runner, directory, reporter, channels, warning_log, StopRequest())
    return instance.run_training()


def schedule_command(runner, directory, env_steps, command):
    runner.callbacks[env_steps] = partial(FileChannel(directory).send_command, command)


def raise_error(error, *arguments):
    raise error


def list_checkpoint_steps(path):
    return sorted(int(checkpoint_path.stem) for checkpoint_path in path.glob("checkpoints/*"))


def test_driver_with_eval_every_evaluates_at_that_interval_and_at_end(tmp_path, directory):
    runner = create_runner(eval__every=3000)
    runner.eval_returns = [1.0, 2.0, 3.0, 4.0]

    summary = run_driver(runner, directory)

    assert runner.evaluation_steps == [3000, 6000, 9000, 10_000]
    lines = [line for line in read_metric_lines(tmp_path) if "eval_return" in line]
    assert [line["env_steps"] for line in lines] == runner.evaluation_steps
    assert [line["eval_return"] for line in lines] == [1, 2, 3, 4]
    assert read_json(tmp_path / "summary.json") == summary
    assert summary == {
        "status": "finished",
        "env_steps": 10_000,
        "updates": 100,
        "seconds": summary["seconds"],
        "eval_return": 4.0,
        "eval_interval": [4.0, 4.0],
        "eval_episodes": 10,
        "eval_cut": 0,
        "eval_failed": 0,
        "eval_deterministic": True,
        "restarts": 0,
        "warnings": [],
    }


def test_driver_without_eval_every_lengthens_interval_by_geometric_mean(directory):
    runner = create_runner(steps=40_000, eval__episodes=10)
    runner.eval_step_count = 400
    run_driver(runner, directory)
    # The intervals are √(4,000 × steps), at least 5,000, and rounded up to whole iterations:
    # 5,000; 5,000; 6,325; 8,246; 10,198.
    assert runner.evaluation_steps == [5000, 10_000, 17_000, 26_000, 37_000, 40_000]


def test_compute_evaluation_interval_with_long_evaluation_is_at_least_its_length():
    assert driver.compute_evaluation_interval(env_steps=10_000, evaluation_steps=90_000) == 90_000


def test_driver_with_noiseless_returns_saves_latest_of_best_weights(tmp_path, directory):
    runner = create_runner(eval__every=2000)
    runner.eval_returns = [-5.0, -2.0, -3.0, -2.0, -4.0]

    summary = run_driver(runner, directory)

    best = directory.checkpoints.load_best_weights()
    assert best.weights.version == 80
    assert best.score.mean == summary["eval_return"] == -2
    assert read_json(tmp_path / "status.json")["last_eval_return"] == -4


@pytest.mark.parametrize(("true_return", "expected_version"), [(10.0, 100), (40.0, 40)])
def test_driver_with_lucky_evaluation_keeps_those_weights_only_if_new_episodes_agree(
    directory, true_return, expected_version
):
    runner = create_runner(eval__every=2000)
    runner.eval_deviation = 20.0
    runner.eval_returns = [0.0, 45.0, 0.0, 0.0, 9.0]
    runner.true_returns = {40: true_return, 100: 8.0}

    summary = run_driver(runner, directory)

    assert directory.checkpoints.load_best_weights().weights.version == expected_version
    assert summary["eval_return"] == runner.true_returns[expected_version]


@pytest.mark.parametrize(
    ("deviation", "episode_length", "expected_count"),
    [(0, 1, 10), (20, 1, 100), (500, 1, 1000), (500, 100, 50), (500, 10_000, 10)],
)
def test_driver_sizes_final_score_by_variance_and_episode_length(
    directory, deviation, episode_length, expected_count
):
    runner = create_runner(eval__every=10**6)
    runner.eval_returns = [100.0]
    runner.eval_deviation = deviation
    runner.eval_step_count = episode_length
    assert run_driver(runner, directory)["eval_episodes"] == expected_count


def test_driver_with_malformed_command_file_keeps_training(tmp_path, directory):
    runner = create_runner()
    (tmp_path / "orders").mkdir()
    runner.callbacks[1000] = partial((tmp_path / "orders" / "1.json").write_text, "{")
    assert run_driver(runner, directory)["status"] == "finished"


def test_driver_with_confirmed_target_return_ends_as_solved(tmp_path, directory):
    runner = create_runner(eval__every=2000, stop__return=7)
    runner.eval_returns = [6.0, 7.0]
    summary = run_driver(runner, directory)
    assert summary["status"] == "solved"
    assert summary["env_steps"] == 4000
    assert list_checkpoint_steps(tmp_path) == [4000]


def test_driver_on_checkpoint_event_saves_state_and_counters(directory):
    runner = create_runner()
    runner.checkpoint_steps = [3000]
    runner.restart_log.count = 2
    saved = []
    runner.callbacks[4000] = lambda: saved.append(directory.checkpoints.load_latest_checkpoint())

    run_driver(runner, directory)

    (checkpoint,) = saved
    assert checkpoint.state.learner.weights.values.tolist() == [30]
    assert checkpoint.counters.env_steps == 3000
    assert checkpoint.counters.updates == 30
    assert checkpoint.counters.progress == 0.3
    assert checkpoint.counters.episodes == 30
    assert checkpoint.counters.restarts == 2


def test_driver_with_many_checkpoints_logs_each_and_keeps_newest(tmp_path, directory):
    runner = create_runner(checkpoint__keep=2, metrics__seconds=1e6)
    runner.checkpoint_steps = [2000, 4000, 7000]
    run_driver(runner, directory)
    assert list_checkpoint_steps(tmp_path) == [7000, 10_000]
    assert {2000, 4000, 7000} <= {line["env_steps"] for line in read_metric_lines(tmp_path)}


def test_driver_on_stop_command_saves_and_scores_last_weights(tmp_path, directory):
    runner = create_runner()
    schedule_command(runner, directory, 3000, {"stop": True})

    summary = run_driver(runner, directory)

    assert summary["status"] == read_json(tmp_path / "status.json")["status"] == "stopped"
    assert summary["env_steps"] == 3000
    assert list_checkpoint_steps(tmp_path) == [3000]
    assert runner.evaluation_steps == [3000]
    assert directory.checkpoints.load_best_weights().weights.version == 30


def test_driver_on_set_commands_applies_valid_one_and_ignores_others(tmp_path, directory, caplog):
    runner = create_runner()
    schedule_command(runner, directory, 1000, {"set": {"algorithm.gamma": 0.5}})
    schedule_command(runner, directory, 2000, {"pause": True})
    schedule_command(runner, directory, 3000, {"set": {"algorithm.lr": 0.25}})

    summary = run_driver(runner, directory)

    assert summary["status"] == "finished"
    assert runner.plan.config.algorithm.lr == 0.25
    assert runner.plan.config.algorithm.gamma == 0.99
    assert read_json(tmp_path / "status.json")["changes"] == {"algorithm.lr": 0.25}
    assert caplog.text.count("ignoring a command") == 2


def test_driver_when_runner_fails_saves_checkpoint_and_writes_failed_summary(tmp_path, directory):
    runner = create_runner()
    runner.callbacks[3000] = partial(raise_error, RunError("actor 0 failed"))

    with pytest.raises(RunError, match="actor 0 failed"):
        run_driver(runner, directory)

    summary = read_json(tmp_path / "summary.json")
    assert summary["status"] == read_json(tmp_path / "status.json")["status"] == "failed"
    assert summary["error"] == "actor 0 failed"
    assert summary["env_steps"] == 3000
    assert list_checkpoint_steps(tmp_path) == [3000]


def test_driver_when_learner_state_is_unavailable_reports_first_error(
    tmp_path, directory, monkeypatch
):
    runner = create_runner()
    runner.callbacks[3000] = partial(raise_error, RunError("the loss is NaN"))
    monkeypatch.setattr(runner, "stop_training", partial(raise_error, RunError("no state")))

    with pytest.raises(RunError, match="the loss is NaN"):
        run_driver(runner, directory)

    assert read_json(tmp_path / "summary.json")["error"] == "the loss is NaN"
    assert list_checkpoint_steps(tmp_path) == []


def test_driver_after_temporary_write_error_warns_and_saves_best_weights_later(
    directory, monkeypatch
):
    runner = create_runner(eval__every=2000)
    runner.eval_returns = [5.0]
    disk_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with monkeypatch.context() as patch:
        patch.setattr(directory.checkpoints, "save_best_weights", partial(raise_error, disk_error))
        runner.callbacks[3000] = patch.undo
        summary = run_driver(runner, directory)

    assert summary["status"] == "finished"
    assert summary["warnings"] == [
        f"could not write to {directory.location}: {disk_error.strerror}"
    ]
    assert directory.checkpoints.load_best_weights().weights.version == 20
