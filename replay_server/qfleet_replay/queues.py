"""The buffers of on-policy algorithms, which use each piece of experience once."""

import math
import time
from collections.abc import Callable
from functools import reduce

import numpy as np

from qfleet_core.data.messages import ExperienceMessage, Sample, Stats
from qfleet_core.errors import RunError
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.running_statistics import merge_statistics
from qfleet_core.utils.trees import merge_trees

# After the first rollout of an iteration arrives, the others get this many seconds, or this many
# times as long as the first took, whichever is longer.
STRAGGLER_TIMEOUT_SECONDS = 2.0
STRAGGLER_TIMEOUT_FACTOR = 3.0


class Queue:
    """The messages that wait for the learner."""

    def __init__(self) -> None:
        self.messages: list[ExperienceMessage] = []
        self.dropped_count = 0

    def get_stats(self) -> Stats:
        """Return the number of messages that are `queued`, and of those `dropped` as stale."""
        return {"queued": len(self.messages), "dropped": self.dropped_count}

    def _pop_all(self, batch_count: int) -> Sample:
        messages = self.messages
        self.messages = []
        data = merge_trees(np.concatenate, [message.experience for message in messages])
        statistics = [message.observation_statistics for message in messages]
        return Sample(
            data, batch_count, observation_statistics=reduce(merge_statistics, statistics)
        )


class AsynchronousQueue(Queue):
    """A FIFO queue with room for one message per actor, because queued experience becomes stale."""

    def __init__(self, plan: RunPlan, index: int) -> None:
        super().__init__()
        self.plan = plan

    def insert(self, message: ExperienceMessage) -> bool:
        """Queue `message`. Return False if the queue is full."""
        if len(self.messages) >= self.plan.actor_count:
            return False
        if message.experience is not None:
            self.messages.append(message)
        return True

    def sample(self, progress: float) -> Sample | None:
        """Return all queued messages, as one batch each."""
        return self._pop_all(batch_count=len(self.messages)) if self.messages else None


class SynchronousQueue(Queue):
    """Collects one rollout from each actor per iteration, all from the current weights.

    An actor that misses an iteration is not waited for again until its next message arrives.
    """

    def __init__(
        self, plan: RunPlan, index: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__()
        self.expected_actors = set(range(plan.actor_count))
        self._clock = clock
        # Local actors cannot fail on their own, and timing must not affect a reproducible run.
        is_local = plan.config.runner == "local"
        self._straggler_timeout = math.inf if is_local else STRAGGLER_TIMEOUT_SECONDS
        self._last_used_version = -1
        self._iteration_start = clock()
        self._deadline = math.inf

    def insert(self, message: ExperienceMessage) -> bool:
        """Queue `message`, or drop it if its iteration is over. Always return True."""
        if message.experience is None:
            raise RunError(
                f"the adder of actor {message.actor_index} returned None, but a synchronous "
                "algorithm needs a rollout from every actor"
            )
        self.expected_actors.add(message.actor_index)
        if message.weights_version <= self._last_used_version:
            self.dropped_count += 1
            return True
        if not self.messages:
            now = self._clock()
            scaled_timeout = STRAGGLER_TIMEOUT_FACTOR * (now - self._iteration_start)
            self._deadline = now + max(self._straggler_timeout, scaled_timeout)
        self.messages.append(message)
        return True

    def sample(self, progress: float) -> Sample | None:
        """Return the iteration's rollouts as one batch, once all arrived or the timeout passed."""
        arrived_actors = {message.actor_index for message in self.messages}
        if not arrived_actors:
            return None
        if self.expected_actors - arrived_actors and self._clock() < self._deadline:
            return None
        self.expected_actors = arrived_actors
        self._iteration_start = self._clock()
        self._last_used_version = max(message.weights_version for message in self.messages)
        return self._pop_all(batch_count=1)
