"""The Ray actor that supplies a `Learner` with samples and publishes its weights."""

import os
import threading
import time
from typing import Any, NamedTuple

import numpy as np
import ray

from qfleet.config.flattening import FlatConfig
from qfleet.runners.messages import Role
from qfleet.runners.ray.messages import Command, IntervalResult
from qfleet.runners.ray.transport import prepare_weights
from qfleet.runners.ray.workers.base import Worker
from qfleet.system.process_setup import configure_torch, has_usable_gpu
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.messages import PriorityUpdate, Sample, Stats
from qfleet_core.run_plan import RandomStream

SAMPLE_TIMEOUT_SECONDS = 0.02
# With replay, new weights are published at this interval. On-policy weights are published at once.
PUBLISH_INTERVAL_SECONDS = 0.02
IDLE_HEARTBEAT_INTERVAL_SECONDS = 0.1
BUSY_HEARTBEAT_INTERVAL_SECONDS = 1.0
# Draining ends after this long without a sample. Before the first update, it waits longer.
DRAIN_TIMEOUT_SECONDS = 0.4
FIRST_SAMPLE_TIMEOUT_SECONDS = 15.0
# After each sync interval the driver gets the state that a replacement would start from. The
# interval doubles up to the steady value, or further if the transfer rate limit requires it.
FIRST_SYNC_INTERVAL_SECONDS = 0.25
STEADY_SYNC_INTERVAL_SECONDS = 2.0
MAX_STATE_BYTES_PER_SECOND = 2e6


class _Proposal(NamedTuple):
    """One learner's input to an iteration. All follow learner 0's, so they make the same updates.

    Attributes:
        is_finished: Whether training is over.
        is_interval_over: Whether the sync interval has ended.
        env_steps: The step count for the schedules.
        has_changes: Whether settings have changed since the last iteration.
        has_sample: Whether this learner has a sample. Every learner's value of this counts.
    """

    is_finished: bool
    is_interval_over: bool
    env_steps: int
    has_changes: bool
    has_sample: bool


class LearnerWorker(Worker):
    """Keeps one sample request pending at each buffer, and learns from whichever completes."""

    role = Role.LEARNER
    globals_stream = RandomStream.LEARNER_GLOBALS

    def __init__(self) -> None:
        self._published_version = -1
        self._sync_interval = FIRST_SYNC_INTERVAL_SECONDS
        self._max_sync_interval = STEADY_SYNC_INTERVAL_SECONDS
        self._sample: Sample | None = None
        self._changes: FlatConfig = {}
        self._applied_changes: FlatConfig = {}
        self._is_finished = False

    def create_rendezvous(self) -> tuple[str, int]:
        """Start the store through which the learners find each other, and return its address."""
        from qfleet_learner.distributed import create_rendezvous_store

        self._rendezvous_store, address = create_rendezvous_store(ray.util.get_node_ip_address())
        return address

    def train_for_interval(self) -> IntervalResult:
        """Train for one sync interval, or until a command ends training."""
        if self._is_finished:
            return IntervalResult(state=None, is_finished=True)
        deadline = time.monotonic() + min(self._sync_interval, self._max_sync_interval)
        while self._run_iteration(deadline):
            pass
        self._queue_priority_updates(self._learner.collect_priority_updates())
        self._publish_weights(blocking=True)
        has_learned = self._learner.update_count > self._initial_update_count
        if has_learned:
            self._sync_interval = min(2 * self._sync_interval, self._max_sync_interval)
        sends_state = self._is_leader and (has_learned or self._is_finished)
        return IntervalResult(self._learner.get_state() if sends_state else None, self._is_finished)

    @property
    def _is_leader(self) -> bool:
        return self._index == 0

    def _configure_torch(self) -> None:
        if self._plan.learner_shares_actor_cores:
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Idle threads must not spin.
        configure_torch(self._plan.learner_threads)
        if self._plan.auto_learner_device != "cpu" and not has_usable_gpu():
            self._plan.auto_learner_device = "cpu"

    def _create_component(
        self,
        state: LearnerState | None = None,
        rendezvous_address: tuple[str, int] | None = None,
        min_version: int = 0,
        **options: Any,
    ) -> None:
        """Create the learner, and publish its weights.

        Args:
            state: The state to continue from.
            rendezvous_address: The result of `create_rendezvous`, if there are several learners.
            min_version: Exceeds every version that the driver has seen from earlier learners.
        """
        from qfleet_learner.devices import select_device
        from qfleet_learner.distributed import DistributedLearnerGroup
        from qfleet_learner.learner import Learner

        settings = self._plan.config.learner
        learner_group = None
        if rendezvous_address:
            device = select_device(self._plan.learner_device)
            learner_group = DistributedLearnerGroup(
                self._index, settings.count, rendezvous_address, device
            )
        self._learner = Learner(self._plan, state, learner_group)
        self._advance_past_published_version(min_version)

        self._initial_update_count = self._learner.update_count
        self._max_sync_interval = self._compute_max_sync_interval()
        self._priority_updates: list[list[PriorityUpdate]] = [
            [] for _ in range(self._plan.buffer_count)
        ]
        self._last_active_time = time.monotonic()
        self._publish_weights(blocking=True)
        threading.Thread(target=self._send_heartbeats_while_busy, daemon=True).start()

    def _send_heartbeats_while_busy(self) -> None:
        """Keep a long update or compilation, or the wait for another learner, from timing out."""
        record_heartbeat = self._context.coordinator.record_heartbeat
        while True:
            time.sleep(BUSY_HEARTBEAT_INTERVAL_SECONDS)
            if self._seconds_since_sync > BUSY_HEARTBEAT_INTERVAL_SECONDS:
                record_heartbeat.remote(self.role, self._index, self._context.generation)

    def _advance_past_published_version(self, min_version: int) -> None:
        """Actors ignore weights whose version does not exceed that of a failed learner's last."""
        own_view = ray.get(self._context.coordinator.get_weights_version.remote())
        published_version = max(self._learner.learner_group.all_gather_object(own_view))
        self._learner.advance_version(max(min_version, published_version + 1))

    def _compute_max_sync_interval(self) -> float:
        tensors = self._learner.updater.get_state_tensors().values()
        transfer_seconds = sum(tensor.nbytes for tensor in tensors) / MAX_STATE_BYTES_PER_SECOND
        interval = max(STEADY_SYNC_INTERVAL_SECONDS, transfer_seconds)
        return min(interval, self._plan.config.checkpoint.seconds)

    def _get_stats(self) -> Stats:
        return self._learner.get_stats()

    def _receive_changes(self, changes: FlatConfig) -> None:
        """Defer `changes` to the next iteration, so that all learners apply them at one update."""
        self._changes = changes

    def _run_iteration(self, deadline: float) -> bool:
        """Learn from one sample if all learners have one. Return whether the interval continues."""
        is_replay = self._plan.buffer_type.is_replay
        if is_replay or self._is_leader:
            self._fetch_sample()
        own_proposal = _Proposal(
            is_finished=self._should_finish(),
            is_interval_over=time.monotonic() > deadline,
            env_steps=self._env_steps,
            has_changes=self._changes != self._applied_changes,
            has_sample=self._sample is not None,
        )
        group = self._learner.learner_group
        rows = group.all_gather_numbers(np.array(own_proposal, np.float64))
        proposals = [_Proposal._make(row) for row in rows.astype(np.int64).tolist()]
        decision = proposals[0]
        self._is_finished = bool(decision.is_finished)
        if decision.has_changes:
            self._applied_changes = group.all_gather_object(self._changes)[0]
            self._plan.apply_changes(self._applied_changes)
        sample = None
        if is_replay and all(proposal.has_sample for proposal in proposals):
            sample = self._sample
        elif not is_replay and decision.has_sample:  # Only learner 0 fetches a rollout.
            sample = group.all_gather_object(self._sample)[0]
        if sample and not decision.is_finished:
            self._learn_from_sample(sample, decision.env_steps)
        self._publish_if_due()
        return not (decision.is_finished or decision.is_interval_over)

    def _should_finish(self) -> bool:
        if self._command is not Command.DRAIN:
            self._last_active_time = time.monotonic()  # The drain timeout starts with the command.
            return self._command is not Command.RUN
        idle_seconds = time.monotonic() - self._last_active_time
        if not self._learner.update_count:
            return idle_seconds > FIRST_SAMPLE_TIMEOUT_SECONDS
        if self._plan.has_unlimited_replay_ratio:
            return True
        # In a group, a sample is of no use if another learner never gets one.
        can_learn = self._sample is not None and self._learner.learner_group.world_size == 1
        return not can_learn and idle_seconds > DRAIN_TIMEOUT_SECONDS

    def _fetch_sample(self) -> None:
        self._request_samples()
        if not self._sample:
            self._sample = self._buffer_client.wait_for_result(SAMPLE_TIMEOUT_SECONDS)
            if self._sample:
                self._learner.batch_loader.update_cache(self._sample)
            self._request_samples()  # Prefetch the next sample during the update.

    def _request_samples(self) -> None:
        own_indices = self._plan.get_shard_indices(self._index)
        progress = self._plan.compute_progress(self._env_steps)
        for index in self._buffer_client.list_idle_indices():
            if index in own_indices:
                position = self._learner.batch_loader.get_cache_position(index)
                updates = self._priority_updates[index]
                self._buffer_client.request_sample(index, updates, progress, position)
                self._priority_updates[index] = []

    def _learn_from_sample(self, sample: Sample, env_steps: int) -> None:
        start_time = time.monotonic()
        self._sample = None
        self._queue_priority_updates(self._learner.learn_from_sample(sample, env_steps))
        self._last_active_time = time.monotonic()
        self._busy_seconds += self._last_active_time - start_time

    def _queue_priority_updates(self, updates: list[PriorityUpdate]) -> None:
        """Keep `updates` for the next sample request to their shard."""
        for update in updates:
            self._priority_updates[update.keys.shard_index].append(update)

    def _publish_if_due(self) -> None:
        buffer_type = self._plan.buffer_type
        has_new_weights = self._published_version < self._learner.update_count
        interval = PUBLISH_INTERVAL_SECONDS if has_new_weights else IDLE_HEARTBEAT_INTERVAL_SECONDS
        if has_new_weights and not buffer_type.is_replay:
            self._publish_weights(blocking=buffer_type.is_synchronous)
        elif self._seconds_since_sync >= interval:
            self._publish_weights(blocking=False)

    def _publish_weights(self, *, blocking: bool) -> None:
        """Send the status. The leader adds its weights if they are new, or if `blocking`."""
        if not blocking and self._is_sync_pending():
            return  # Do not copy weights that `_synchronize` would not send.
        version = self._learner.update_count
        weights = None
        if self._is_leader and (blocking or self._published_version < version):
            weights = prepare_weights(self._learner.get_weights())
        self._synchronize(blocking=blocking, new_weights=weights)
        self._published_version = version
