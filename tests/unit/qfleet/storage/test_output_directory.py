"""Where a run is written when it is submitted as a Ray job."""

from pathlib import Path

import pytest

import qfleet
from qfleet.storage.run_directory import resolve_output_directory


def test_resolve_output_directory_outside_job_uses_working_directory(monkeypatch):
    monkeypatch.delenv("RAY_JOB_CONFIG_JSON_ENV_VAR", raising=False)
    assert resolve_output_directory("runs/a", "name") == str(Path.cwd() / "runs/a")


def test_resolve_output_directory_in_job_never_uses_temporary_directory(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert resolve_output_directory("runs/a", "name") == str(Path.home() / "qfleet/runs/a")
    assert resolve_output_directory("s3://bucket/a", "name") == "s3://bucket/a"
    temporary_path = "/tmp/ray/session/runtime_resources/working_dir_files/x/runs"
    with pytest.raises(qfleet.UsageError, match="in the job's temporary directory"):
        resolve_output_directory(temporary_path, "name")
