"""Starts `qfleet train` as a user would, and observes it from outside."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.runs import QFLEET_COMMAND, read_json


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was still false after {timeout_seconds} seconds")
        time.sleep(0.05)
    return result


class TrainingProcess:
    """A `qfleet train` subprocess, whose output goes to `log_path`."""

    def __init__(self, output_directory, process, log_path):
        self.output_directory = output_directory
        self.process = process
        self.log_path = log_path
        self.known_processes = {psutil.Process(process.pid)}

    def read_status(self):
        """Return `status.json`. Raise the process's output if it has failed."""
        if self.process.poll():
            raise RuntimeError(self.log_path.read_text())
        status = read_json(self.output_directory / "status.json")
        return status or {"updates": 0, "env_steps": 0, "components": []}

    def read_summary(self):
        return read_json(self.output_directory / "summary.json")

    def record_descendants(self):
        """Add them to `known_processes` now, because they cannot be found once reparented."""
        with suppress(psutil.NoSuchProcess):
            self.known_processes |= set(psutil.Process(self.process.pid).children(recursive=True))

    def list_surviving_processes(self):
        return list(filter(is_alive, self.known_processes))


@contextmanager
def start_training(output_directory, *arguments):
    """Run `qfleet train` within this context, and kill it with SIGKILL on exit."""
    log_path = output_directory.with_name(f"{output_directory.name}.log")
    command = [*QFLEET_COMMAND, "train", *arguments, "--out", str(output_directory)]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield TrainingProcess(output_directory, process, log_path)
        finally:
            process.kill()
