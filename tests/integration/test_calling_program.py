"""`qfleet.train` leaves the program that calls it alone."""

import json
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import is_alive, wait_until
from tests.support.runs import ROOT, read_json


def is_pid_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return is_alive(psutil.Process(pid))
    return False


@pytest.mark.parametrize("runner", ["local", "ray"])
def test_train_changes_no_caller_state_and_ends_only_environment_processes(tmp_path, runner):
    command = [sys.executable, "-m", "tests.support.calling_program", runner, tmp_path]
    result = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE).stdout)
    try:
        assert result["status"] == "finished"
        assert result["during"] == ["signal handlers"]  # They make a signal save the run.
        assert result["after"] == []
        assert result["has_own_draws"]
        assert result["other_children"] == []
        assert not result["has_imported_ray"]
        assert len(result["env_pids"]) >= 4
        wait_until(lambda: not any(map(is_pid_alive, result["env_pids"])), timeout_seconds=20)
        assert list(map(is_pid_alive, result["own_pids"])) == [True, True]
    finally:
        for pid in filter(is_pid_alive, result["own_pids"]):
            psutil.Process(pid).kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_to_caller_of_ray_run_reaches_its_driver(tmp_path, number):
    program = (
        "import qfleet; qfleet.train('apex', {'env.id': 'CartPole-v1', 'steps': 10**9}, 'run')"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as process:
        try:
            wait_until(lambda: read_json(tmp_path / "run" / "status.json").get("updates"))
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            assert process.wait(60) != 0
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), timeout_seconds=30)
    expected_status = "stopped" if number == signal.SIGTERM else None
    assert read_json(tmp_path / "run" / "summary.json").get("status") == expected_status
