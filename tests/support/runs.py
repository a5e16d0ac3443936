"""Starts short training runs, and reads what they write."""

import json
import subprocess
import sys
from pathlib import Path

import qfleet

ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = ROOT / "tests" / "stored"
QFLEET_COMMAND = [sys.executable, "-m", "qfleet"]


def convert_to_dotted_keys(settings):
    """Convert keyword arguments such as `env__id` to keys such as `env.id`."""
    return {key.replace("__", "."): value for key, value in settings.items()}


def run_training(
    output_directory,
    env="CartPole-v1",
    preset="apex",
    callbacks=(),
    demonstrations=None,
    **settings,
):
    """Call `qfleet.train` quietly, by default on the local runner."""
    overrides = {"env.id": env, "runner": "local", "metrics.port": None}
    overrides |= convert_to_dotted_keys(settings)
    return qfleet.train(
        preset,
        overrides,
        output_directory,
        quiet=True,
        callbacks=callbacks,
        demonstrations=demonstrations,
    )


def run_cli(*arguments, cwd=ROOT):
    command = [*QFLEET_COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def read_json(path):
    """Return the content of a JSON file, or an empty dict if it does not exist."""
    return json.loads(path.read_text()) if path.exists() else {}


def read_metric_lines(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
