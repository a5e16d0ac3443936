"""`qfleet sweep`, through the command line."""

import json
import re
import subprocess

from qfleet.utils.text_format import format_number
from tests.support.processes import wait_until
from tests.support.runs import QFLEET_COMMAND, ROOT, read_json, run_cli

# The environment exits the process every `period` steps, so the trials with 50 fail.
SWEEP_ARGUMENTS = [
    "sweep",
    "a2c",
    "env.id=tests.support.envs:FailingEnv",
    "env.kwargs.failure_mode=exit",
    "steps=2000",
    "actors.envs=2",
    "--grid=env.kwargs.period=[1e9, 300]",
    "--seeds=2",
    "--at-once=1",
]


def read_ranking_rows(page):
    """Return the cells of each row of a report's ranking table, without its header."""
    table = re.search(r"<table>(.*?)</table>", page, re.DOTALL)[1]
    return [re.findall(r"<td>(.*?)</td>", row) for row in table.split("<tr>")[2:]]


def read_first_plot_traces(page):
    return json.loads(re.search(r'<script type="application/json">(.*?)</script>', page)[1])[0]


def test_sweep_after_kill_skips_complete_trials_and_reports_failed_ones(tmp_path):
    arguments = [*SWEEP_ARGUMENTS, "--out", tmp_path]
    with subprocess.Popen([*QFLEET_COMMAND, *arguments], cwd=ROOT) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*/run.json"))) == 3)
        finally:
            process.kill()
    write_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/summary.json")}
    assert write_times

    result = run_cli(*arguments)

    assert result.returncode == 1, result.stderr
    assert {path: path.stat().st_mtime_ns for path in write_times} == write_times
    assert not any(path.parent.name in result.stdout for path in write_times)
    failures = re.findall(r"period=(\d+),seed=(\d)-\w+: failed. exit status 3", result.stdout)
    assert failures == [("300", "0"), ("300", "1")]
    summaries = [read_json(path) for path in tmp_path.glob("*/summary.json")]
    assert [summary["status"] for summary in summaries] == ["finished"] * 2

    page = (tmp_path / "report.html").read_text()
    best_row, worst_row = read_ranking_rows(page)
    printed_rows = [re.split(r"\s{2,}", line) for line in result.stdout.splitlines()[-3:-1]]
    assert printed_rows == [best_row, worst_row]
    settings, run_count, score, _, solved_count, failed_count, *_ = best_row
    assert settings.startswith("env.kwargs.period=1000000000")
    assert (run_count, solved_count, failed_count) == ("2", "0", "0")
    mean_return = sum(summary["eval_return"] for summary in summaries) / 2
    assert score == format_number(mean_return)
    assert worst_row[:6] == ["env.kwargs.period=300", "2", "-", "-", "0", "2"]
    # An interval band and a mean curve. The failed trials were never evaluated.
    assert [trace["name"] for trace in read_first_plot_traces(page)] == [settings] * 2
