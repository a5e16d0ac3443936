"""`qfleet set`, `qfleet stop` and `follow_policy` on a run in another process."""

import pytest

import qfleet
from qfleet.control.channel import open_channel
from qfleet.control.commands import change_settings
from tests.support.fault_injection import ENDLESS_RUN
from tests.support.http_client import fetch_text
from tests.support.processes import start_training, wait_until
from tests.support.runs import run_cli


@pytest.mark.parametrize("runner", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_running_run_through_its_directory_is_changed_followed_and_stopped(tmp_path, runner):
    directory = tmp_path / "run"

    def read_status():
        return open_channel(directory).read_status()

    def count_actor_series():
        return fetch_text(read_status()["metrics_url"]).count("qfleet_actor_epsilon{")

    with start_training(directory, "cartpole/apex", *ENDLESS_RUN, f"runner={runner}") as run:
        wait_until(lambda: run.read_status()["updates"])
        policy = qfleet.follow_policy(directory, seconds=0.1)
        first_version = policy.version

        assert run_cli("set", directory, "actors.count=3", "algorithm.lr=5e-4").returncode == 0
        wait_until(lambda: read_status()["actors"] == 3)
        wait_until(lambda: read_status()["lr"] == pytest.approx(5e-4, rel=0.01))
        episode_count = read_status()["episodes"]

        change_settings(directory, {"actors.count": 1, "replay.ratio": 0.5})
        wait_until(lambda: count_actor_series() == 1)
        wait_until(lambda: read_status()["replay_ratio"] < 4)
        assert read_status()["episodes"] >= episode_count
        wait_until(lambda: policy.act([0, 0, 0, 0]) in (0, 1) and policy.version > first_version)
        with pytest.raises(qfleet.UsageError, match=r"only actors\.count"):
            change_settings(directory, {"algorithm.gamma": 0.5})

        assert run_cli("stop", directory).stdout.startswith("stopped at step")
        assert run.process.wait(60) == 0

    assert run.read_summary()["status"] == "stopped"
    second_stop = run_cli("stop", directory)
    assert second_stop.returncode == 2
    assert "its status is stopped" in second_stop.stderr
