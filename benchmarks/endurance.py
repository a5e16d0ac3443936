"""The costs of long runs: growth over time, memory, checkpoints and reports.

Usage: python -m benchmarks.endurance [--list] [GROUP...]
"""

import itertools
import json
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import psutil

import qfleet
from benchmarks.commands import time_command
from benchmarks.components import NO_EVALUATION, collect_messages, create_filled_shard
from benchmarks.groups import Group, bind_output_directory, run_groups
from qfleet.config.loader import load_config
from qfleet.trainer.planner import prepare_run
from qfleet_core.settings import CheckpointSettings
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.processes import TrainingProcess, start_training, wait_until
from tests.support.runs import read_metric_lines

STARTUP_SECONDS = 60
SHUTDOWN_SECONDS = 30
SOAK_SECONDS = 18 * 60
SNAPSHOT_COUNT = 60
SNAPSHOTS_PER_WINDOW = 10
PROBE_INTERVAL_SECONDS = 0.5
MEMORY_CAPACITY = 10**7
CHECKPOINT_PERIOD_SECONDS = CheckpointSettings().seconds
CHECKPOINT_RUN_SECONDS = 195
SAVE_WINDOW_SECONDS = 4  # A save takes much less.
SAVE_WINDOW_LEAD_SECONDS = 0.5
REPORT_RUN_COUNT = 20
REPORT_LINE_COUNT = 100_000


class Snapshot(NamedTuple):
    """A run's `status`, its processes' memory by name, and the CPU's speed just before."""

    status: dict[str, Any]
    memory_bytes: dict[str, int]
    cpu_speed: float


def measure_cpu_speed(seconds: float) -> float:
    """Return a fixed loop's runs per CPU second, which tell CPU drift from a slowing run."""
    durations = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        start_time = time.thread_time()
        sum(number * number for number in range(100_000))
        durations.append(time.thread_time() - start_time)
        time.sleep(PROBE_INTERVAL_SECONDS)
    return 1 / fmean(durations)


def collect_snapshots(run: TrainingProcess) -> list[Snapshot]:
    run.record_descendants()
    names_by_pid = {run.process.pid: "driver"}
    for component in run.read_status()["components"]:
        names_by_pid[component["pid"]] = f"{component['role']} {component['index']}"
    for process in run.list_surviving_processes():
        names_by_pid.setdefault(process.pid, f"{process.name()} ({process.pid})")
    snapshots = []
    for _ in range(SNAPSHOT_COUNT):
        cpu_speed = measure_cpu_speed(SOAK_SECONDS / SNAPSHOT_COUNT)
        memory_bytes = {
            names_by_pid[process.pid]: process.memory_info().rss
            for process in run.list_surviving_processes()
        }
        snapshots.append(Snapshot(run.read_status(), memory_bytes, cpu_speed))
    return snapshots


def count_spilled_files(run: TrainingProcess) -> int:
    """Return the number of files that the run's Ray has spilled from its object store."""
    raylet = next(p for p in run.list_surviving_processes() if p.name() == "raylet")
    option = next(word for word in raylet.cmdline() if word.startswith("--log_dir="))
    session_directory = Path(option.partition("=")[2]).parent
    return len(list(session_directory.glob("ray_spilled_objects*/*")))


def print_soak_results(output_directory: Path) -> None:
    arguments = ["acrobot/apex", "stop.return=null", "steps=1e10", "replay.capacity=200000"]
    with start_training(output_directory, *arguments, "actors.count=2", "replay.shards=2") as run:
        wait_until(lambda: run.read_status()["updates"], STARTUP_SECONDS)
        snapshots = collect_snapshots(run)
        spilled_count = count_spilled_files(run)
        run.process.terminate()
        run.process.wait(SHUTDOWN_SECONDS)
    middle = snapshots[SNAPSHOT_COUNT // 2 - 1]
    last = snapshots[-1]
    for name, memory_bytes in sorted(last.memory_bytes.items()):
        growth = memory_bytes / middle.memory_bytes[name] - 1
        print(f"{name}: {memory_bytes / 1e6:.0f} MB, {growth:+.2%} over the second half")
    # The first window only provides the start of the second.
    windows = itertools.batched(snapshots, SNAPSHOTS_PER_WINDOW, strict=True)
    for previous, window in itertools.pairwise(windows):
        start = previous[-1].status
        end = window[-1].status
        rate = (end["env_steps"] - start["env_steps"]) / (end["seconds"] - start["seconds"])
        cpu_speed = fmean(snapshot.cpu_speed for snapshot in window)
        print(
            f"until minute {end['seconds'] / 60:.0f}: {rate:,.0f} steps/s, "
            f"at a CPU speed of {cpu_speed:.0f} loops/s"
        )
    fill = min(entry["fill"] for entry in middle.status["components"] if "fill" in entry)
    print(
        f"replay {fill:.0%} full at the midpoint; {last.status['restarts']} restarts; "
        f"{spilled_count} files spilled",
        flush=True,
    )


def measure_shard_memory(capacity: int) -> str:
    overrides = {"runner": "local", "steps": 10**8, "replay.ratio": None}
    plan = prepare_run(load_config("acrobot/apex", overrides | {"replay.capacity": capacity}))
    messages = collect_messages(plan)
    ReplayShard(prepare_run(load_config("acrobot/apex")), 0).insert(messages[0])  # Loads Numba.
    initial_bytes = psutil.Process().memory_info().rss
    shard = create_filled_shard(plan, messages, transition_count=int(1.2 * capacity))
    growth_bytes = psutil.Process().memory_info().rss - initial_bytes
    return (
        f"{shard.transition_count:,} transitions take {growth_bytes / 1e6:.0f} MB; "
        f"the plan estimated {plan.shard.expected_bytes / 1e6:.0f} MB"
    )


def print_shard_memory() -> None:
    # A new process has no freed memory to reuse.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(measure_shard_memory, MEMORY_CAPACITY).result(), flush=True)


def print_checkpoint_cost(output_directory: Path, preset: str) -> None:
    """On Ray, compare the updates during each save with those just before and after it."""
    overrides = NO_EVALUATION | {
        "steps": 10**9,
        "stop.return": None,
        "stop.seconds": CHECKPOINT_RUN_SECONDS,
        "metrics.seconds": 0.2,
        "checkpoint.seconds": CHECKPOINT_PERIOD_SECONDS,
        "checkpoint.keep": 9,
        "learner.compile_after": None,
    }
    lines = read_metric_lines(qfleet.train(preset, overrides, output_directory, quiet=True))
    seconds = [line["seconds"] for line in lines]
    updates = [line["updates"] for line in lines]
    lost_fractions = []
    for path in sorted(output_directory.glob("checkpoints/*"))[:-1]:
        window_start = np.load(path)["run_seconds"] - SAVE_WINDOW_LEAD_SECONDS
        window_edges = window_start + SAVE_WINDOW_SECONDS * np.arange(-1, 3)
        before, during, after = np.diff(np.interp(window_edges, seconds, updates))
        lost_seconds = (1 - 2 * during / (before + after)) * SAVE_WINDOW_SECONDS
        lost_fractions.append(lost_seconds / CHECKPOINT_PERIOD_SECONDS)
    replay_bytes = sum(path.stat().st_size for path in output_directory.glob("replay/*"))
    details = ", ".join(f"{fraction:+.1%}" for fraction in lost_fractions)
    print(
        f"{preset}: {fmean(lost_fractions):.1%} of updates lost ({details}), "
        f"with {replay_bytes / 1e6:.0f} MB of replay",
        flush=True,
    )


def print_report_cost(output_directory: Path) -> None:
    """Time a report on copies of one run, whose metric lines are repeated to make a long log."""
    run = qfleet.train("cartpole/apex", {"runner": "local"}, output_directory / "0", quiet=True)
    lines = itertools.cycle(read_metric_lines(run))
    with (run.path / "metrics.jsonl").open("w") as file:
        for second in range(REPORT_LINE_COUNT):
            counters = {"seconds": second, "env_steps": 9999 * second}
            print(json.dumps(next(lines) | counters), file=file)
    for index in range(1, REPORT_RUN_COUNT):
        config_path = shutil.copytree(run.path, output_directory / str(index)) / "config.yaml"
        config_text = config_path.read_text()
        config_path.write_text(config_text.replace("n_step: 3", f"n_step: {1 + index % 4}"))
    report_path = output_directory / "report.html"
    seconds = time_command("-m", "qfleet", "report", output_directory, "--out", report_path)
    print(f"report: {seconds:.1f} s, {report_path.stat().st_size / 1e6:.1f} MB", flush=True)


GROUPS = [
    Group(
        "soak",
        STARTUP_SECONDS + SOAK_SECONDS + SNAPSHOT_COUNT * PROBE_INTERVAL_SECONDS + SHUTDOWN_SECONDS,
        bind_output_directory(print_soak_results),
    ),
    Group("memory", 2 * STARTUP_SECONDS, print_shard_memory),
    *(
        Group(
            f"checkpoint-{task}",
            STARTUP_SECONDS + CHECKPOINT_RUN_SECONDS + SHUTDOWN_SECONDS,
            bind_output_directory(print_checkpoint_cost, f"{task}/apex"),
        )
        for task in ("cartpole", "atari")
    ),
    Group("report", 3 * STARTUP_SECONDS, bind_output_directory(print_report_cost)),
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__)
