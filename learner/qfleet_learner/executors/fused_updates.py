"""Runs all the updates of a sample as one wrapped function, which on a GPU is one launch."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithms.base import Updater, UpdateResult
from qfleet_core.data.messages import Sample
from qfleet_learner.device_transfer import BatchLoader, DeviceSample


class FusedUpdates:
    """Wraps the gathering of each batch's frames and the step on it with `executor`."""

    def __init__(self, updater: Updater, executor: Executor, batch_loader: BatchLoader) -> None:
        self._updater = updater
        self._executor = executor
        self._batch_loader = batch_loader
        self._functions: dict[Any, Callable[[DeviceSample], UpdateResult]] = {}

    def try_updates(self, sample: Sample) -> UpdateResult | None:
        """Make all updates of `sample`, unless the host has work to do between them.

        Returns:
            The last update's result with the priorities of all, or None if none was made.
        """
        count = sample.batch_count
        if sample.compressed_stacks or not self._updater.can_fuse_updates(count):
            return None
        step = self._executor.get_unwrapped_step(self._updater, count)
        if not step:
            return None
        if (step, count) not in self._functions:
            function = partial(self._take_steps, step, count)
            self._functions[step, count] = self._executor.wrap_function(function)
        result = self._functions[step, count](self._batch_loader.upload_sample(sample))
        self._updater.finish_fused_updates(count, result)
        return result

    def _take_steps(
        self, step: Callable[[Any], UpdateResult], count: int, sample: DeviceSample
    ) -> UpdateResult:
        results = [step(batch) for batch in self._batch_loader.split_batches(sample, count)]
        priorities = torch.cat([cast(Tensor, result.priorities) for result in results])
        return results[-1]._replace(priorities=priorities)
