"""Runs the scripts of `benchmarks/baselines`, each in its virtual environment."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from benchmarks.baselines.harness import REPLY_PREFIX
from tests.support.runs import ROOT

OLDER_PYTHON_LIBRARIES = {"cpprb", "reverb"}


class BaselineProcess:
    """A running baseline script, whose stderr goes to `error_log`."""

    def __init__(self, process: subprocess.Popen, error_log: IO[str]) -> None:
        self._process = process
        self._error_log = error_log

    def read_result(self) -> dict[str, Any]:
        """Wait for the script to exit, and return its result."""
        output, _ = self._process.communicate()
        if self._process.returncode:
            raise self._create_error()
        return json.loads(output.splitlines()[-1])

    def measure_rate(self, seconds: float) -> float:
        """Have a script in `harness.serve_measurements` run for `seconds`, and return its rate."""
        print(seconds, file=self._process.stdin, flush=True)
        return float(self.read_reply())

    def start_next_workload(self) -> None:
        """Move the script to its next `serve_measurements`, and wait until it is ready."""
        print(file=self._process.stdin, flush=True)
        self.read_reply()

    def read_reply(self) -> str:
        for line in self._process.stdout:
            if line.startswith(REPLY_PREFIX):
                return line.removeprefix(REPLY_PREFIX)
        raise self._create_error()

    def _create_error(self) -> RuntimeError:
        self._error_log.seek(0)
        return RuntimeError(f"{self._process.args} failed:\n{self._error_log.read()}")


@contextmanager
def start_script(script_name: str, arguments: dict[str, Any]) -> Iterator[BaselineProcess]:
    """Run a script within this context, and kill it on exit."""
    is_older = arguments.get("library") in OLDER_PYTHON_LIBRARIES
    python = ROOT / (".venv-older-baselines" if is_older else ".venv-baselines") / "bin/python"
    if not python.exists():
        raise SystemExit(f"{python} does not exist: run `make benchmark-install`")
    with (
        tempfile.TemporaryFile("w+") as error_log,
        subprocess.Popen(
            [python, ROOT / f"benchmarks/baselines/{script_name}.py", json.dumps(arguments)],
            env=os.environ | {"PYTHONPATH": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=error_log,
            text=True,
        ) as process,
    ):
        try:
            yield BaselineProcess(process, error_log)
        finally:
            process.kill()


def run_baseline(script_name: str, **arguments: Any) -> dict[str, Any]:
    """Run a script to its end, and return its result."""
    with start_script(script_name, arguments) as process:
        return process.read_result()


@contextmanager
def start_baselines(
    script_name: str, libraries: list[str], **arguments: Any
) -> Iterator[dict[str, BaselineProcess]]:
    """Yield a process for each library, once all are waiting in `harness.serve_measurements`."""
    with ExitStack() as stack:
        processes = {}
        for library in libraries:
            process = stack.enter_context(
                start_script(script_name, {"library": library} | arguments)
            )
            process.read_reply()
            processes[library] = process
        yield processes
