"""Runs the jobs of a reproduction in parallel, and caches their results."""

import json
import math
import multiprocessing
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import qfleet
from benchmarks.groups import Group, format_group_name
from qfleet.system.resources import count_cores
from qfleet.trainer.run_summary import Run

RESULT_DIRECTORY = Path("runs/results")
SINGLE_CORE_OVERRIDES = {"runner": "local", "learner.threads": 1, "metrics.port": None}
REFERENCE_CORE_COUNT = 2


class Job:
    """A call of `function(*arguments)` on one core. The result must be JSON-serializable."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    @property
    def result_path(self) -> Path:
        return (
            RESULT_DIRECTORY / f"{format_group_name(self.function.__name__, *self.arguments)}.json"
        )

    def write_result(self) -> None:
        result = self.function(*self.arguments)
        self.result_path.write_text(json.dumps(result))

    def read_result(self) -> Any:
        return json.loads(self.result_path.read_text())


def run_missing_jobs(jobs: list[Job]) -> None:
    """Run the jobs that have no cached result, one on each core."""
    missing_jobs = [job for job in jobs if not job.result_path.exists()]
    if not missing_jobs:
        return
    RESULT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(count_cores()) as pool:
        pool.map(Job.write_result, missing_jobs, chunksize=1)
        pool.close()
        pool.join()


def create_group(name: str, jobs: list[Job], seconds_per_job: float) -> Group:
    """Return the group that runs `jobs`, each of which takes at most about `seconds_per_job`."""
    seconds = math.ceil(len(jobs) / REFERENCE_CORE_COUNT) * seconds_per_job
    return Group(name, seconds, partial(run_missing_jobs, jobs))


def train_or_resume(name: str, preset: str, overrides: dict[str, Any], seed: int) -> Run:
    """Train on one core, in a directory of `RESULT_DIRECTORY`. A complete run is reused."""
    output_directory = RESULT_DIRECTORY / format_group_name(name, seed)
    all_overrides = SINGLE_CORE_OVERRIDES | overrides | {"seed": seed}
    return qfleet.train(preset, all_overrides, output_directory, quiet=True)
