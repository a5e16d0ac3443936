"""The `Runner` on Ray: it owns the connection, and delegates to a `Supervisor`."""

import logging
import os
from contextlib import ExitStack

from qfleet.config.defaults import choose_shard_count
from qfleet.config.flattening import FlatConfig
from qfleet.runners.base import Runner
from qfleet.runners.messages import Role, RunnerEvent, WorkerStatus
from qfleet.runners.ray.cluster import wait_for_resources
from qfleet.runners.ray.connection import connect_to_ray
from qfleet.runners.ray.messages import Method
from qfleet.runners.ray.roles import count_run_processes
from qfleet.runners.ray.run_state import RunState
from qfleet.runners.ray.supervisor import COORDINATOR_TIMEOUT_SECONDS, Supervisor
from qfleet.storage.checkpoints import TrainingState
from qfleet.storage.replay_checkpoints import ReplayCheckpointer, ShardCaller
from qfleet.system.signals import StopRequest
from qfleet_core.data.evaluation import Evaluation
from qfleet_core.data.weights import Weights
from qfleet_core.errors import RunError
from qfleet_core.run_plan import EnvCall, RunPlan

logger = logging.getLogger("qfleet")

# The messages in flight in addition to those that wait at the buffers, as a number of segments
# per actor: the one being sent, and as much again for each of samples and priority updates.
EXTRA_SEGMENTS_IN_FLIGHT = 3
# A replay checkpoint transfers one float64 priority for each frame of a shard.
CHECKPOINT_BYTES_PER_FRAME = 8
OBJECT_STORE_SAFETY_FACTOR = 2
MIN_SHARD_SEGMENTS = 4


class RayRunner(Runner):
    """Runs each component in its own process. The driver is not on the data path.

    Attributes:
        supervisor: It is None until `start` has connected to Ray.
    """

    def __init__(
        self,
        plan: RunPlan,
        initial_state: TrainingState | None,
        replay_checkpointer: ReplayCheckpointer | None = None,
    ) -> None:
        super().__init__(plan, initial_state, replay_checkpointer)
        self.supervisor: Supervisor | None = None
        self._state = RunState(plan.start.env_steps, plan.start.updates, initial_state)
        self._cleanup = ExitStack()

    @property
    def env_steps(self) -> int:
        """The steps of all actors, as of the coordinator's last overview."""
        return self._state.env_steps

    @property
    def update_count(self) -> int:
        """The learner's updates. It includes those that were lost with a failed learner."""
        return self._state.update_count

    @property
    def is_evaluating(self) -> bool:
        """Whether an evaluation is in progress. Training continues during it."""
        return bool(self.supervisor and self.supervisor.is_evaluating)

    @property
    def is_drained(self) -> bool:
        """Whether the learner has used the remaining experience."""
        return self._state.is_drained

    def start(self, stop_request: StopRequest) -> None:
        """Connect to Ray, wait for resources, and start every process."""
        plan = self.plan
        connection = connect_to_ray(count_run_processes(plan), estimate_object_store_bytes(plan))
        is_private = self._cleanup.enter_context(connection)
        from qfleet.runners.ray.backend import RayCluster, RayWorkerPool  # It imports Ray.

        cluster = RayCluster(is_private)
        self.supervisor = Supervisor(
            plan,
            self._state,
            RayWorkerPool(),
            cluster,
            self.restart_log,
            stop_request,
            self.replay_checkpointer,
            home_directory=os.environ.get("HOME") if is_private else None,
        )
        self._cleanup.callback(self.supervisor.close)
        if not is_private:
            wait_for_resources(plan, cluster, stop_request)
        self.supervisor.start_training()

    def advance(self) -> RunnerEvent | None:
        """Supervise the processes for a short time, and add actors if the cluster has grown."""
        assert self.supervisor
        event = self.supervisor.advance()
        if actor_count := self.supervisor.placement_monitor.propose_actor_count():
            logger.info("the cluster has grown: now %d actors", actor_count)
            self.apply_changes({"actors.count": actor_count})
        return event

    def start_evaluation(self, evaluation: Evaluation | None = None) -> None:
        """Start `evaluation`, or one of the newest weights."""
        assert self.supervisor
        self.supervisor.start_evaluation(evaluation)

    def apply_changes(self, changes: FlatConfig) -> None:
        """Change settings here and in every worker."""
        assert self.supervisor
        previous_actor_count = self.plan.actor_count
        super().apply_changes(changes)
        self.supervisor.publish_changes(self.changes)
        if self.plan.actor_count != previous_actor_count and self._state.is_acting:
            if self.plan.buffer_type.is_synchronous:  # The rollout is divided again.
                self.supervisor.restart_roles(Role.ACTOR, Role.LEARNER, Role.BUFFER)
            else:
                self._add_shards(self.supervisor)

    def call_envs(self, call: EnvCall) -> None:
        """Add `call` to the plan, and send it to the actors that exist already."""
        super().call_envs(call)
        if self.supervisor:
            self.supervisor.registry.notify_coordinator(Method.SET_ENV_CALLS, self.plan.env_calls)

    def _add_shards(self, supervisor: Supervisor) -> None:
        """If the actors now need more shards, redistribute replay through a checkpoint."""
        plan = self.plan
        checkpointer = self.replay_checkpointer
        if not (checkpointer and plan.shard and plan.has_default_shard_count):
            return
        shard_count = choose_shard_count(plan.config, plan.may_cache_frames)
        sizes = plan.shard.scale_sizes(plan.buffer_count / shard_count)
        segment_frames = plan.config.actors.envs * plan.segment_length // plan.steps_per_replay_item
        if (
            shard_count <= plan.buffer_count
            or sizes.frame_capacity < MIN_SHARD_SEGMENTS * segment_frames
        ):
            return
        checkpointer.start_save(self.get_shard_callers()).result()
        if checkpointer.is_last_save_complete:
            logger.info("dividing replay among %d shards", shard_count)
            supervisor.restart_roles(Role.LEARNER, Role.BUFFER)
            plan.config.replay.shards = shard_count
            plan.shard = sizes
            checkpointer.set_shard_sizes(shard_count, sizes.frame_capacity)

    def start_draining(self) -> None:
        """Stop the actors, and let the learners use the remaining experience."""
        assert self.supervisor
        self.supervisor.start_draining()

    def stop_training(self) -> TrainingState | None:
        """Return the learner's last state, or None if `start` failed."""
        return self.supervisor.stop_training() if self.supervisor else None

    def get_weights(self) -> Weights | None:
        """Return the coordinator's weights, or None if it has none or does not respond in time."""
        if not self.supervisor:
            return None
        from qfleet.runners.ray.transport import resolve_weights  # It imports Ray.

        registry = self.supervisor.registry
        coordinator = registry.get_worker(Role.COORDINATOR)
        if not coordinator:
            return None
        try:
            published = registry.pool.call_and_wait(
                coordinator.process, Method.GET_WEIGHTS, timeout_seconds=COORDINATOR_TIMEOUT_SECONDS
            )
        except RunError:
            return None
        return resolve_weights(published)

    def get_shard_callers(self) -> list[ShardCaller | None]:
        """Return a caller for each shard that is ready."""
        if not self.supervisor:
            return [None] * self.plan.buffer_count
        return self.supervisor.launcher.get_shard_callers()

    def get_worker_statuses(self) -> list[WorkerStatus]:
        """Return the statuses in the coordinator's last overview."""
        return self.supervisor.status_monitor.get_statuses() if self.supervisor else []

    def close(self) -> None:
        """Close the environments, kill every process, and disconnect from Ray."""
        self._cleanup.close()


def estimate_object_store_bytes(plan: RunPlan) -> int:
    """Return an object store size that holds all messages that can be in flight at once."""
    if shard := plan.shard:
        # Frames are sent in the form in which replay stores them: once each, and compressed.
        step_bytes = shard.expected_bytes // (shard.frame_capacity * plan.steps_per_replay_item)
        checkpoint_bytes = CHECKPOINT_BYTES_PER_FRAME * shard.frame_capacity
    else:
        step_bytes = plan.spec.frame_bytes * plan.spec.stack_size
        checkpoint_bytes = 0
    all_segments_bytes = step_bytes * plan.env_count * (plan.segment_length + 1)
    message_bytes = all_segments_bytes * (plan.buffer_count + EXTRA_SEGMENTS_IN_FLIGHT)
    return OBJECT_STORE_SAFETY_FACTOR * (message_bytes + checkpoint_bytes)
