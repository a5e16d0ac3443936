"""The command line, as separate processes."""

import json
import os
import pty
import signal
import subprocess

import psutil
import pytest

from tests.support.http_client import fetch_text
from tests.support.processes import is_alive, wait_until
from tests.support.runs import QFLEET_COMMAND, read_json, run_cli
from tests.support.saved_state import load_latest_checkpoint

LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_cli_train_eval_and_status_on_one_run_agree(tmp_path):
    training = run_cli("train", "catch/q-table", "runner=local", "--out", tmp_path)
    assert training.returncode == 0
    assert "solved: return 1 " in training.stdout
    assert "\x1b" not in training.stdout

    evaluation = json.loads(run_cli("eval", tmp_path, "--episodes", 7, "--json").stdout)
    assert evaluation["mean_return"] == 1
    assert evaluation["returns"] == [1] * 7

    status = json.loads(run_cli("status", tmp_path, "--json").stdout)
    assert status["env_steps"] == read_json(tmp_path / "summary.json")["env_steps"]
    assert status["status"] == "solved"
    assert status["components"] == []
    assert run_cli("status", tmp_path).stdout.split()[:2] == ["status", "solved"]


def test_cli_presets_lists_names_with_descriptions():
    assert "cartpole/apex         CartPole to 475" in run_cli("presets").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train cartpole/apex stepz=5", "there is no setting stepz"),
        ("train apex env.id=Nope-v0", "Environment `Nope` doesn't exist"),
        ("train apex env.id=Pendulum-v1", "apex does not fit Pendulum-v1"),
        ("train cartpole/apex replay.capacity=1e12", "replay.capacity=1,000,000,000,000 needs"),
        ("status nowhere", "nowhere is not a qfleet run"),
        ("eval nowhere", "nowhere is not a qfleet run"),
    ],
)
def test_cli_with_invalid_input_exits_2_with_one_line_and_writes_nothing(
    tmp_path, command, message
):
    result = run_cli(*command.split(), cwd=tmp_path)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


def test_cli_train_on_terminal_shows_live_display(tmp_path):
    arguments = ["cartpole/apex", "runner=local", "steps=9000", "--out", tmp_path]
    command = [*QFLEET_COMMAND, "train", *arguments]
    reader, writer = pty.openpty()
    with subprocess.Popen(command, stdout=writer, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(writer)
        output = b""
        while b"saved in" not in output:
            output += os.read(reader, 4096)
    os.close(reader)
    assert process.returncode == 0
    erase_line = b"\x1b[2K"
    for text in (erase_line, b"bottleneck", b"left", b"greedy"):
        assert text in output


def list_listening_addresses(pids):
    return {
        connection.laddr.ip
        for connection in psutil.net_connections()
        if connection.pid in pids and connection.status == psutil.CONN_LISTEN
    }


@pytest.mark.parametrize(
    ("runner", "signal_number"),
    [("local", signal.SIGTERM), pytest.param("ray", signal.SIGINT, marks=pytest.mark.ray)],
)
def test_cli_train_on_signal_saves_and_leaves_no_process(tmp_path, runner, signal_number):
    arguments = ["cartpole/apex", f"runner={runner}", "stop.return=null", "--out", tmp_path]
    process = subprocess.Popen([*QFLEET_COMMAND, "train", *arguments], start_new_session=True)
    try:
        wait_until(lambda: read_json(tmp_path / "status.json").get("updates"))
        status = json.loads(run_cli("status", tmp_path, "--json").stdout)
        roles = sorted(component["role"] for component in status["components"])
        assert roles == ["actor", "actor", "evaluator", "learner", "shard", "shard"]
        assert 'qfleet_shard_rows{shard="1"}' in fetch_text(status["metrics_url"])

        driver = psutil.Process(process.pid)
        process_tree = [driver, *driver.children(recursive=True)]
        pids = {member.pid for member in process_tree}
        assert {component["pid"] for component in status["components"]} <= pids
        addresses = list_listening_addresses(pids)
        assert "127.0.0.1" in addresses
        assert addresses <= LOOPBACK_ADDRESSES

        os.killpg(process.pid, signal_number)  # A terminal signals the whole process group.
        assert process.wait(120) == 128 + signal_number
    finally:
        process.kill()
    wait_until(lambda: not any(map(is_alive, process_tree)), timeout_seconds=30)
    summary = read_json(tmp_path / "summary.json")
    assert summary["status"] == "stopped"
    assert load_latest_checkpoint(tmp_path).counters.updates == summary["updates"] > 0
