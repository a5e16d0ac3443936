"""What importing and starting qfleet loads and changes. Each test has a new interpreter."""

import subprocess
import sys

import pytest

from tests.support.runs import ROOT

SLOW_PACKAGES = {"numba", "ray", "torch"}


def run_python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def list_imported_packages(import_log):
    """Return the top-level names in the output of `python -X importtime`."""
    lines = [line for line in import_log.splitlines() if line.startswith("import time:")]
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


@pytest.mark.parametrize(
    ("command", "exit_status", "expected_text"),
    [
        ("--help", 0, "Usage: qfleet"),
        ("train cartpole/apex stepz=5", 2, "error: there is no setting stepz"),
        ("check cartpole/apex stepz=5", 2, "error: there is no setting stepz"),
    ],
)
def test_cli_with_help_or_config_error_imports_no_slow_package(
    tmp_path, command, exit_status, expected_text
):
    result = run_python("-X", "importtime", "-m", "qfleet", *command.split(), cwd=tmp_path)
    assert result.returncode == exit_status
    assert expected_text in result.stdout + result.stderr
    packages = list_imported_packages(result.stderr)
    assert "qfleet_core" in packages
    assert packages & SLOW_PACKAGES == set()


def test_prepare_run_with_builtin_algorithm_imports_no_slow_package():
    program = """
import qfleet.cli, qfleet.trainer.api, qfleet.trainer.session
from qfleet.config.loader import load_config
from qfleet.trainer.planner import prepare_run
print(prepare_run(load_config("cartpole/apex")).actor_count)
"""
    result = run_python("-X", "importtime", "-c", program)
    assert result.stdout == "2\n", result.stderr
    packages = list_imported_packages(result.stderr)
    assert "gymnasium" in packages
    assert packages & SLOW_PACKAGES == set()


def test_import_of_qfleet_leaves_yaml_safe_dumper_and_loader_unchanged():
    program = """
import yaml

def print_yaml_behavior():
    print(yaml.safe_dump(["1e-4"]).strip(), yaml.safe_load("[1e-4, 010]"))

print_yaml_behavior()
import qfleet.config.parser, qfleet.trainer.api
print_yaml_behavior()
"""
    result = run_python("-c", program)
    # YAML 1.1 reads 1e-4 as a string, so it needs no quotes, and 010 as octal.
    assert result.stdout.splitlines() == ["- 1e-4 ['1e-4', 8]"] * 2, result.stderr
