import errno
import os

import pytest

from qfleet.control.file_channel import FileChannel
from qfleet.metrics.reporter import DriverStatus, MetricsReporter, WarningLog
from qfleet.storage.run_directory import get_run_directory
from qfleet_core.data.evaluation import Score
from tests.support.components import create_plan
from tests.support.fake_runner import FakeRunner
from tests.support.runs import read_json


class RecordingSink:
    def __init__(self):
        self.records = []

    def write_record(self, record):
        self.records.append(record)


class FullDiskSink:
    def write_record(self, record):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def runner():
    runner = FakeRunner(create_plan(metrics__seconds=10))
    runner.advance()
    return runner


def create_driver_status(seconds, status="running"):
    best_score, last_score = (Score(mean, 0.0, 1.0, 1, 1) for mean in (9.0, 4.0))
    return DriverStatus(status, seconds, best_score, last_score, checkpoint_age=1.5)


def test_publish_metrics_with_several_sinks_sends_each_the_same_record(tmp_path, runner):
    sinks = [RecordingSink(), RecordingSink()]
    channel = FileChannel(get_run_directory(tmp_path))
    reporter = MetricsReporter(runner, sinks, [channel], WarningLog("runs/a"))

    reporter.publish_metrics(create_driver_status(2.0))

    (record,) = sinks[0].records
    assert sinks[1].records == [record]
    assert read_json(tmp_path / "status.json") == record.status
    (log_line,) = record.log_lines
    counters = {"seconds": 2.0, "env_steps": 1000, "updates": 10, "episodes": 10, "restarts": 0}
    assert counters.items() <= log_line.items()
    assert log_line.items() <= record.status.items()
    assert {name: record.status[name] for name in ("status", "eval_return")} == {
        "status": "running",
        "eval_return": 9.0,
    }
    assert [component["role"] for component in record.status["components"]] == ["actor", "learner"]
    assert not {"components", "eval_return"} & log_line.keys()


def test_publish_metrics_with_failing_sink_warns_once_and_reaches_others(tmp_path, runner, caplog):
    earlier_sink = RecordingSink()
    later_sink = RecordingSink()
    channel = FileChannel(get_run_directory(tmp_path))
    warning_log = WarningLog("runs/a")
    sinks = [earlier_sink, FullDiskSink(), later_sink]
    reporter = MetricsReporter(runner, sinks, [channel], warning_log)

    for seconds in (1, 2, 3):
        reporter.publish_metrics(create_driver_status(seconds))

    assert warning_log.messages == ["could not write to runs/a: No space left on device"]
    assert caplog.messages == warning_log.messages
    assert [record.status["seconds"] for record in later_sink.records] == [1, 2, 3]
    assert earlier_sink.records == later_sink.records
    assert read_json(tmp_path / "status.json")["seconds"] == 3


def test_publish_metrics_includes_log_line_only_when_due_or_forced(runner):
    sink = RecordingSink()
    reporter = MetricsReporter(runner, [sink], [], WarningLog("runs/a"))
    for seconds in (0, 9, 10, 12, 21, 22):
        reporter.publish_metrics(create_driver_status(seconds), force_line=seconds == 12)
    assert len(sink.records) == 6
    logged_seconds = [line["seconds"] for record in sink.records for line in record.log_lines]
    assert logged_seconds == [0, 10, 12, 22]


def test_publish_metrics_before_learner_reports_sends_nothing(runner, monkeypatch):
    actor_status, _ = runner.get_worker_statuses()
    monkeypatch.setattr(runner, "get_worker_statuses", lambda: [actor_status])
    sink = RecordingSink()
    reporter = MetricsReporter(runner, [sink], [], WarningLog("runs/a"))
    reporter.publish_metrics(create_driver_status(1), force_line=True)
    assert sink.records == []


def test_publish_metrics_sends_weights_once_a_second_and_at_end_unless_failed(tmp_path, runner):
    channel = FileChannel(get_run_directory(tmp_path))
    reporter = MetricsReporter(runner, [], [channel], WarningLog("runs/a"))
    statuses = [(0, "running"), (0.5, "running"), (1, "running"), (1.5, "finished"), (9, "failed")]
    versions = []
    for seconds, status in statuses:
        reporter.publish_metrics(create_driver_status(seconds, status))
        versions.append(channel.read_weights().version)
        runner.advance()
    assert versions == [10, 10, 30, 40, 40]


def test_end_evaluation_logs_it_at_its_start_before_later_lines(runner):
    sink = RecordingSink()
    reporter = MetricsReporter(runner, [sink], [], WarningLog("runs/a"))
    reporter.begin_evaluation(create_driver_status(1))
    runner.start_evaluation()
    evaluation = runner.advance().evaluation
    runner.advance()
    reporter.publish_metrics(create_driver_status(2))
    reporter.end_evaluation(create_driver_status(3), evaluation)
    lines = [line for record in sink.records for line in record.log_lines]
    assert [(line["env_steps"], "eval_return" in line) for line in lines] == [
        (1000, True),
        (2000, False),
    ]
