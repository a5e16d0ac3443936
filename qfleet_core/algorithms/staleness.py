"""Bounds the policy lag of the asynchronous policy gradient algorithms."""

from collections.abc import Callable

import torch

from qfleet_core.algorithms.base import UpdateResult
from qfleet_core.run_plan import RunPlan

# By default, this many messages may be learned from between an actor's weights and its message.
MAX_STALE_MESSAGES = 16
MAX_STALE_MESSAGES_PER_ACTOR = 4


class StalenessFilter:
    """Drops experience whose weights are more than `algorithm.max_staleness` updates old.

    Attributes:
        dropped_count: The number of messages that it has dropped.
    """

    def __init__(self, plan: RunPlan, updates_per_message: int = 1) -> None:
        self._plan = plan
        self._updates_per_message = updates_per_message
        self.dropped_count = 0

    def train_if_recent(self, staleness: int, train: Callable[[], UpdateResult]) -> UpdateResult:
        """Call `train` unless `staleness` is over the limit. Report both outcomes as metrics."""
        message_count = MAX_STALE_MESSAGES + MAX_STALE_MESSAGES_PER_ACTOR * self._plan.actor_count
        limit = self._plan.config.get_value("algorithm.max_staleness")
        metrics = {}
        if staleness > (limit or message_count * self._updates_per_message):
            self.dropped_count += 1
        else:
            metrics = train().metrics | {"staleness": torch.tensor(float(staleness))}
        return UpdateResult(metrics | {"stale_dropped": torch.tensor(float(self.dropped_count))})
