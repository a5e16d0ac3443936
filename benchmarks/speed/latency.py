"""Seconds that a user waits for a command, from its start."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import RUNNERS, time_command
from benchmarks.groups import Group
from benchmarks.speed.results import Row, Series
from tests.support.fault_injection import get_newest_checkpoint_step
from tests.support.processes import start_training, wait_until

QFLEET = ("-m", "qfleet")
REPEAT_COUNT = 3
USAGE_ERROR_STATUS = 2
STEPS_BY_PRESET = {"cartpole/apex": 20_000, "atari/apex": 30_000}
# For one start-up of training, and for training a preset and timing the commands on its run.
STARTUP_SECONDS = 30
SECONDS_PER_PRESET = 240


def create_row(label: str, seconds: list[float]) -> Row:
    return Row(f"Seconds for {label}", Series(seconds), is_duration=True)


def time_first_update(output_directory: Path, *arguments: str) -> float:
    """Return the seconds until `status.json`, written four times a second, shows a new update."""
    (output_directory / "status.json").unlink(missing_ok=True)
    is_resume = get_newest_checkpoint_step(output_directory) > 0
    start_time = time.perf_counter()
    with start_training(output_directory, *arguments) as run:
        first_status = wait_until(lambda: run.read_status()["components"] and run.read_status())
        initial_updates = first_status["updates"] if is_resume else 0
        wait_until(lambda: run.read_status()["updates"] > initial_updates)
        seconds = time.perf_counter() - start_time
        run.process.terminate()
        run.process.wait()
    return seconds


def measure_startup_rows(output_directory: Path) -> Iterator[Row]:
    repeats = range(REPEAT_COUNT)
    yield create_row("`qfleet --help`", [time_command(*QFLEET, "--help") for _ in repeats])
    invalid_command = (*QFLEET, "train", "cartpole/apex", "stepz=1")
    seconds = [time_command(*invalid_command, expected_status=USAGE_ERROR_STATUS) for _ in repeats]
    yield create_row("a config error", seconds)
    for runner in RUNNERS:
        seconds = []
        for _ in repeats:
            seconds.append(time_first_update(output_directory, "acrobot/apex", f"runner={runner}"))
            shutil.rmtree(output_directory)
        yield create_row(f"the first update, {runner}", seconds)


def measure_preset_rows(run_directory: Path, preset: str) -> Iterator[Row]:
    """Train `preset` briefly, and time the commands that use the run."""
    arguments = [preset, "runner=local", "stop.return=null"]
    arguments += ["replay.ratio=0.5", "eval.max_steps=500"]
    steps = STEPS_BY_PRESET[preset]
    time_command(*QFLEET, "train", *arguments, f"steps={steps}", "--out", run_directory)
    load_policy = f"import qfleet; qfleet.load_policy({str(run_directory)!r})"
    commands = {
        "`check`": (*QFLEET, "check", preset),
        "`eval` of 10 episodes": (*QFLEET, "eval", run_directory, "--episodes", 10),
        "`export`": (*QFLEET, "export", run_directory, run_directory.with_suffix(".onnx")),
        "`load_policy`, with its imports": ("-c", load_policy),
    }
    for name, command in commands.items():
        yield create_row(f"{name}, `{preset}`", [time_command(*command)])
    seconds = time_first_update(run_directory, *arguments)
    yield create_row(f"a resume, to its first update, `{preset}`", [seconds])


def measure_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_startup_rows(Path(directory, "startup"))
        for preset in STEPS_BY_PRESET:
            yield from measure_preset_rows(Path(directory, preset.replace("/", "-")), preset)


GROUPS = [
    Group(
        "latency",
        len(RUNNERS) * REPEAT_COUNT * STARTUP_SECONDS + len(STEPS_BY_PRESET) * SECONDS_PER_PRESET,
        measure_rows,
    )
]
