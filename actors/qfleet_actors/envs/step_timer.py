"""Measures how long an environment's step takes, and how much of that it waits."""

import time
from statistics import fmean

from qfleet_core.run_plan import StepTime

# The slowest steps are left out, because they include first calls and other processes' time.
KEPT_STEP_FRACTION = 0.9


class StepTimer:
    """A context that records the times of each step that it surrounds."""

    def __init__(self) -> None:
        self._samples: list[StepTime] = []

    def __enter__(self) -> None:
        self._start = StepTime(time.perf_counter(), time.process_time())

    def __exit__(self, *exception: object) -> None:
        cpu_seconds = time.process_time() - self._start.cpu_seconds
        self._samples.append(StepTime(time.perf_counter() - self._start.wall_seconds, cpu_seconds))

    def compute_step_time(self, env_count: int) -> StepTime:
        """Return the trimmed mean for one environment, if each sample stepped `env_count`."""
        kept = sorted(self._samples)[: max(int(KEPT_STEP_FRACTION * len(self._samples)), 1)]
        return StepTime(*(fmean(times) / env_count for times in zip(*kept, strict=True)))
