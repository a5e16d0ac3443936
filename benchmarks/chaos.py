"""Kill processes of real runs by their ids, and check that the runs recover.

Usage: python -m benchmarks.chaos [--list] [GROUP...]

- workers: kills random workers of a run on Ray.
- driver: kills a driver that saves constantly, at random times.
- envs: trains on a CartPole that raises, exits or hangs every 1,500 steps.
- resume: sends SIGTERM to a run on Ray, and compares its evaluations after each resume.
"""

import itertools
import os
import random
import signal
import time
from pathlib import Path
from statistics import mean, median, stdev

from benchmarks.groups import Group, bind_output_directory, run_groups
from qfleet.storage.run_directory import get_run_directory
from tests.support.fault_injection import (
    ENDLESS_RUN,
    RECOVERY_TIMEOUT_SECONDS,
    get_newest_checkpoint_step,
    kill_driver_repeatedly,
    kill_random_workers,
    wait_for_recovery,
)
from tests.support.processes import start_training, wait_until
from tests.support.runs import read_metric_lines

KILL_COUNTS = {"apex": 17, "ppo": 17, "a3c": 16}
DRIVER_KILL_COUNT = 50
STOP_COUNT = 6
SIGNAL_COUNT = 20
MAX_SIGNAL_DELAY_SECONDS = 30
STEPS_BETWEEN_STOPS = 70_000
EARLY_EVALUATION_COUNT = 3

# The time limits of starting, reaching the score after the kills, and shutting down.
WORKER_RUN_SECONDS = 120 + 180 + 2 * RECOVERY_TIMEOUT_SECONDS
SECONDS_PER_DRIVER_KILL = 20  # A restart takes about 5 s, or 12 s on Ray.
FAILING_ENV_TIMEOUT_SECONDS = 900
STOP_INTERVAL_TIMEOUT_SECONDS = 120


def print_worker_recovery(output_directory: Path, algorithm: str, seed: int) -> None:
    preset = f"cartpole/{algorithm}"
    kill_count = KILL_COUNTS[algorithm]
    seconds = kill_random_workers(output_directory, preset, kill_count, random.Random(seed))
    print(
        f"{preset}: {kill_count} kills; recovered in a median of {median(seconds):.1f} s and at "
        f"most {max(seconds):.1f} s; reached its score",
        flush=True,
    )


def print_driver_recovery(output_directory: Path, seed: int) -> None:
    count = kill_driver_repeatedly(output_directory, DRIVER_KILL_COUNT, random.Random(seed))
    print(
        f"{DRIVER_KILL_COUNT} kills, {count} during a write; each run resumed from the newest "
        "checkpoint",
        flush=True,
    )


def print_env_recovery(output_directory: Path, failure_mode: str) -> None:
    overrides = ["env.id=tests.support.envs:FailingEnv", f"env.kwargs.failure_mode={failure_mode}"]
    with start_training(output_directory, "cartpole/apex", *overrides, "seed=1") as run:
        run.process.wait(FAILING_ENV_TIMEOUT_SECONDS)
        print(failure_mode, run.read_summary(), flush=True)


def print_suspension_recovery(output_directory: Path) -> None:
    """Stop a process of each role with SIGSTOP, and never let it continue."""
    with start_training(
        output_directory,
        "cartpole/apex",
        *ENDLESS_RUN,
        "actors.count=1",
        "replay.shards=1",
        "eval.every=5000",
    ) as run:
        wait_until(lambda: run.read_status()["updates"])
        for role in ("actor", "shard", "learner", "evaluator", "coordinator"):
            status = run.read_status()
            run.record_descendants()
            pids = {component["role"]: component["pid"] for component in status["components"]}
            for process in run.list_surviving_processes():
                if process.cmdline()[0].startswith("ray::Coordinator"):
                    pids["coordinator"] = process.pid
            os.kill(pids[role], signal.SIGSTOP)
            seconds = wait_for_recovery(
                run, status["restarts"] + 1, len(status["components"]), 4 * RECOVERY_TIMEOUT_SECONDS
            )
            print(f"{role}: replaced, and training continued, after {seconds:.0f} s", flush=True)


def print_signal_results(output_directory: Path) -> None:
    """Send SIGTERM at random moments of one run on Ray, and compare its summary and checkpoint."""
    rng = random.Random(0)
    match_count = 0
    for _ in range(SIGNAL_COUNT):
        with start_training(output_directory, "cartpole/apex", *ENDLESS_RUN) as run:
            wait_until(lambda: "writing to" in run.log_path.read_text())
            time.sleep(rng.uniform(0, MAX_SIGNAL_DELAY_SECONDS))
            run.process.terminate()
            run.process.wait(RECOVERY_TIMEOUT_SECONDS)
        checkpoint = get_run_directory(output_directory).checkpoints.load_latest_checkpoint()
        counts = (
            run.read_summary().get("updates", 0),
            checkpoint.counters.updates if checkpoint else 0,
        )
        match_count += counts[0] == counts[1]
        print(counts, end=" ", flush=True)
    print(f"\nthe summary's updates equal the checkpoint's {match_count} of {SIGNAL_COUNT} times")


def train_and_stop(output_directory: Path, process_count: int, start_step: int) -> float:
    """Train with `process_count` actors and shards, then send SIGTERM. Return the time to save."""
    arguments = ["acrobot/apex", "stop.return=null", "seed=1", "eval.every=5000", "steps=1e6"]
    arguments += [f"actors.count={process_count}", f"replay.shards={process_count}"]
    with start_training(output_directory, *arguments) as run:
        wait_until(
            lambda: run.read_status()["env_steps"] > start_step + STEPS_BETWEEN_STOPS,
            STOP_INTERVAL_TIMEOUT_SECONDS,
        )
        run.process.terminate()
        signal_time = time.monotonic()
        wait_until(
            lambda: get_newest_checkpoint_step(output_directory) > start_step,
            RECOVERY_TIMEOUT_SECONDS,
        )
        seconds = time.monotonic() - signal_time
        run.process.wait()
    return seconds


def print_resume_effect(output_directory: Path) -> None:
    """Stop and resume a run repeatedly, alternating between 1 and 2 actors and shards."""
    stop_steps = [STEPS_BETWEEN_STOPS]  # The first part is twice as long, to learn the task.
    save_seconds = []
    for index in range(STOP_COUNT + 1):
        save_seconds.append(train_and_stop(output_directory, 1 + index % 2, stop_steps[-1]))
        stop_steps.append(get_newest_checkpoint_step(output_directory))
    print(f"saved at most {max(save_seconds):.2f} s after the signal")
    lines = [line for line in read_metric_lines(output_directory) if "eval_return" in line]
    early_returns = []
    later_returns = []
    for start, stop in itertools.pairwise(stop_steps[1:]):
        returns = [line["eval_return"] for line in lines if start < line["env_steps"] <= stop]
        early_returns += returns[:EARLY_EVALUATION_COUNT]
        later_returns += returns[EARLY_EVALUATION_COUNT:]
        print([round(value) for value in returns])
    for label, returns in (
        (f"the first {EARLY_EVALUATION_COUNT} evaluations after a resume", early_returns),
        ("the others", later_returns),
    ):
        print(f"{label}: {mean(returns):.1f} ± {stdev(returns):.1f}, of {len(returns)}", flush=True)


GROUPS = [
    *(
        Group(
            f"workers-{algorithm}",
            WORKER_RUN_SECONDS + KILL_COUNTS[algorithm] * (RECOVERY_TIMEOUT_SECONDS + 1),
            bind_output_directory(print_worker_recovery, algorithm, seed),
        )
        for seed, algorithm in enumerate(KILL_COUNTS)
    ),
    *(
        Group(
            f"driver-{seed + 1}",
            DRIVER_KILL_COUNT * SECONDS_PER_DRIVER_KILL,
            bind_output_directory(print_driver_recovery, seed),
        )
        for seed in range(2)
    ),
    *(
        Group(
            f"envs-{mode}",
            FAILING_ENV_TIMEOUT_SECONDS,
            bind_output_directory(print_env_recovery, mode),
        )
        for mode in ("raise", "exit", "hang")
    ),
    Group(
        "suspensions",
        24 * RECOVERY_TIMEOUT_SECONDS,
        bind_output_directory(print_suspension_recovery),
    ),
    Group(
        "signals",
        SIGNAL_COUNT * 2 * MAX_SIGNAL_DELAY_SECONDS,
        bind_output_directory(print_signal_results),
    ),
    Group(
        "resume",
        (STOP_COUNT + 1) * (STOP_INTERVAL_TIMEOUT_SECONDS + RECOVERY_TIMEOUT_SECONDS),
        bind_output_directory(print_resume_effect),
    ),
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__)
