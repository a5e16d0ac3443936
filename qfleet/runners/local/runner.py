"""Calls every component in turn in this process, so that a seed always gives the same run."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from qfleet.config.flattening import FlatConfig
from qfleet.runners.base import IntervalTimer, Runner
from qfleet.runners.local.watchdog import Watchdog
from qfleet.runners.messages import (
    CheckpointDue,
    EvaluationFinished,
    Role,
    RunnerEvent,
    WorkerStatus,
)
from qfleet.storage.checkpoints import TrainingState
from qfleet.storage.replay_checkpoints import ReplayCheckpointer, ShardCaller
from qfleet.system.process_setup import is_process_claimed, use_torch_threads
from qfleet.system.signals import StopRequest
from qfleet_actors.actor import Actor
from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_actors.evaluator import EvaluationTask, Evaluator
from qfleet_core.data.buffer import (
    ExperienceBuffer,
    PrioritizedBuffer,
    create_buffer,
    sample_buffer,
)
from qfleet_core.data.evaluation import Evaluation
from qfleet_core.data.weights import Weights
from qfleet_core.errors import Interrupted
from qfleet_core.run_plan import RandomStream, RunPlan
from qfleet_core.utils.global_rng import (
    get_global_rng_state,
    preserve_global_rng,
    seed_global_generators,
    set_global_rng_state,
)
from qfleet_core.utils.serialization import (
    Arrays,
    add_prefix,
    decode_json,
    encode_json,
    strip_prefix,
)
from qfleet_learner.learner import Learner


class LocalRunner(Runner):
    """No experience is in flight between calls of `advance`, so a run can resume exactly there.

    Attributes:
        actors: The actors, by index.
        buffers: The replay shards, or the one queue.
        learner: The learner. It is created last, so it is None if `start` did not finish.
    """

    def __init__(
        self,
        plan: RunPlan,
        initial_state: TrainingState | None,
        replay_checkpointer: ReplayCheckpointer | None = None,
    ) -> None:
        super().__init__(plan, initial_state, replay_checkpointer)
        self.actors: list[Actor] = []
        self.buffers: list[ExperienceBuffer] = []
        self.learner: Learner | None = None
        self._cleanup = ExitStack()
        self._buffer_lock = threading.Lock()  # Another thread saves the replay shards.
        self._checkpoint_timer = IntervalTimer(plan.config.checkpoint.seconds)
        self._evaluation_task: EvaluationTask | None = None
        self._env_steps = plan.start.env_steps
        self._segment_count = 0
        self._acting_seconds = 0.0
        self._learning_seconds = 0.0
        self._is_draining = False
        self._is_drained = False
        self._is_mid_iteration = False

    @property
    def env_steps(self) -> int:
        """The steps of all actors."""
        return self._env_steps

    @property
    def update_count(self) -> int:
        """The learner's updates."""
        return self.learner.update_count if self.learner else self.plan.start.updates

    @property
    def is_evaluating(self) -> bool:
        """Whether an evaluation is in progress. Training pauses for it."""
        return self._evaluation_task is not None

    @property
    def is_drained(self) -> bool:
        """Whether the learner has used the remaining experience."""
        return self._is_drained

    def start(self, stop_request: StopRequest) -> None:
        """Create the buffers, the actors, the evaluator and the learner."""
        plan = self.plan
        self._configure_process()
        self._watchdog = Watchdog(plan.env_timeout_seconds, stop_request)
        self._cleanup.enter_context(self._watchdog.run_in_background())
        self.buffers = [create_buffer(plan, index) for index in range(plan.buffer_count)]
        if self.replay_checkpointer:
            for index in range(plan.buffer_count):
                shard = partial(self._call_shard, index)
                self.replay_checkpointer.start_restore(index, shard).result()
        self._cleanup.callback(self._resize_actors, 0)
        with suppress(Interrupted):
            self._resize_actors(plan.actor_count)
            self._create_evaluator()
            state = self.initial_state
            if state and state.local_runner:
                self._load_state_dict(state.local_runner)
            self.learner = Learner(plan, state.learner if state else None)
        self._checkpoint_timer.reset()

    def advance(self) -> RunnerEvent | None:
        """Continue the evaluation or, without one, run one iteration of training."""
        assert self.learner
        with suppress(Interrupted):
            if self._evaluation_task:
                return self._continue_evaluation(self._evaluation_task)
            self._is_mid_iteration = True
            self._run_iteration(self.learner)
            self._is_mid_iteration = False
            if self._checkpoint_timer.reset_if_expired():
                return CheckpointDue(TrainingState(self.learner.get_state()))
        return None

    def start_evaluation(self, evaluation: Evaluation | None = None) -> None:
        """Start `evaluation`, or one of the learner's current weights."""
        assert self.learner
        evaluation = evaluation or self._evaluator.create_evaluation(self.learner.get_weights())
        self._evaluation_task = self._evaluator.run_evaluation(evaluation)

    def apply_changes(self, changes: FlatConfig) -> None:
        """Change settings, and create or close actors to match."""
        super().apply_changes(changes)
        plan = self.plan
        with suppress(Interrupted):
            if (
                self.learner
                and plan.buffer_type.is_synchronous
                and len(self.actors) != plan.actor_count
            ):
                # The rollout is divided again, which changes the shapes that all of them expect.
                plan.start = replace(plan.start, attempt=plan.start.attempt + 1)  # For new seeds.
                self.learner = Learner(plan, self.learner.get_state())
                self.buffers = [create_buffer(plan, 0)]
                self._resize_actors(0)
            self._resize_actors(plan.actor_count)

    def start_draining(self) -> None:
        """Stop acting once the learner has made an update."""
        self._is_draining = True

    def stop_training(self) -> TrainingState | None:
        """Return the learner's state and, unless an iteration was interrupted, the actors'."""
        self._evaluation_task = None
        if not self.learner:
            return None
        self.learner.collect_priority_updates()
        local_state = {} if self._is_mid_iteration else self._get_state_dict()
        return TrainingState(self.learner.get_state(), local_state)

    def get_weights(self) -> Weights | None:
        """Return the learner's current weights."""
        return self.learner.get_weights() if self.learner else None

    def get_shard_callers(self) -> list[ShardCaller | None]:
        """Return a caller for each shard."""
        return [partial(self._call_shard, index) for index in range(len(self.buffers))]

    def get_worker_statuses(self) -> list[WorkerStatus]:
        """Return the current status of each component."""
        if not self.learner:
            return []
        acting = {"busy_seconds": self._acting_seconds}
        learning = {"busy_seconds": self._learning_seconds}
        return [
            *(WorkerStatus(Role.ACTOR, a.index, a.get_stats() | acting) for a in self.actors),
            WorkerStatus(Role.EVALUATOR, 0, {}),
            WorkerStatus(Role.LEARNER, 0, self.learner.get_stats() | learning),
            *(WorkerStatus(Role.BUFFER, i, b.get_stats()) for i, b in enumerate(self.buffers)),
        ]

    def close(self) -> None:
        """Close the environments, and restore the process-wide settings."""
        self._cleanup.close()

    @property
    def _seeds_global_rng(self) -> bool:
        """Whether the run uses the global generators. Otherwise they are the caller's."""
        plan = self.plan
        return (
            is_process_claimed()
            or bool(plan.global_generators)
            or plan.config.has_custom_torch_code
        )

    def _configure_process(self) -> None:
        """Seed the global generators and configure torch, until `close`."""
        if self._seeds_global_rng:
            self._cleanup.enter_context(preserve_global_rng())
            seed_global_generators(self.plan.create_rng(RandomStream.LOCAL_GLOBALS))
        self._cleanup.enter_context(use_torch_threads(self.plan.learner_threads))

    def _run_iteration(self, learner: Learner) -> None:
        """Learn or act. Actors wait until the learner has caught up, so no insert is refused."""
        plan = self.plan
        is_rate_limited = plan.buffer_type.is_replay and not plan.has_unlimited_replay_ratio
        if is_rate_limited and self._learn_from_buffers(learner):
            return
        if self._is_draining and self.update_count:
            self._is_drained = True
            return
        total_env_steps = self._env_steps  # The actors of one rollout see the same count.
        for _ in range(len(self.actors) if plan.buffer_type.is_synchronous else 1):
            self._collect_segment(learner, total_env_steps)
        self._learn_from_buffers(learner)

    def _collect_segment(self, learner: Learner, total_env_steps: int) -> None:
        """Let the next actor, in round-robin order, collect and insert one segment."""
        start_time = time.monotonic()
        cycle, actor_index = divmod(self._segment_count, len(self.actors))
        actor = self.actors[actor_index]
        if actor.weights_version < learner.update_count:
            actor.load_weights(learner.get_weights())
        previous_steps = actor.env_steps
        with self._watchdog.monitor_call(calls_envs=True):
            message = actor.collect_segment(total_env_steps)
        self._env_steps += actor.env_steps - previous_steps
        # Each actor cycles through the shards, so that every shard gets every actor's experience.
        buffer = self.buffers[(cycle + actor_index) % len(self.buffers)]
        with self._buffer_lock:
            buffer.insert(message)
        self._segment_count += 1
        self._acting_seconds += time.monotonic() - start_time

    def _learn_from_buffers(self, learner: Learner) -> bool:
        """Learn from one sample of each buffer that has one. Return whether any had."""
        start_time = time.monotonic()
        has_learned = False
        progress = self.plan.compute_progress(self._env_steps)
        for index, buffer in enumerate(self.buffers):
            cache_position = learner.batch_loader.get_cache_position(index)
            with self._buffer_lock:
                sample = sample_buffer(buffer, progress, cache_position)
            if not sample:
                continue
            with self._watchdog.monitor_call(calls_envs=False):
                priority_updates = learner.learn_from_sample(sample, self._env_steps)
            with self._buffer_lock:
                for update in priority_updates:
                    shard = cast(PrioritizedBuffer, self.buffers[update.keys.shard_index])
                    shard.update_priorities(update)
            has_learned = True
        self._learning_seconds += time.monotonic() - start_time
        return has_learned

    def _continue_evaluation(self, task: EvaluationTask) -> EvaluationFinished | None:
        self._evaluation_task = None  # An interrupted generator cannot continue.
        with self._watchdog.monitor_call(calls_envs=True):
            try:
                next(task)
            except StopIteration as stop:
                return EvaluationFinished(stop.value)
        self._evaluation_task = task
        return None

    def _call_shard(self, index: int, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._buffer_lock:
            return function(self.buffers[index], *arguments)

    def _create_recovery_policy(self, owner_name: str) -> RecoveryPolicy:
        record_restart = partial(self.restart_log.record_restart, f"an environment of {owner_name}")
        return RecoveryPolicy(self._watchdog.send_heartbeat, record_restart)

    def _create_evaluator(self) -> None:
        plan = self.plan
        with self._watchdog.monitor_call(calls_envs=True):
            self._evaluator = Evaluator(
                plan.config,
                plan.spec,
                plan.create_rng(RandomStream.EVALUATION),
                plan.evaluator_first_env_index,
                self._create_recovery_policy("the evaluator"),
                device_name=plan.actor_device,
                private_generators=plan.private_generators,
            )
        self._cleanup.callback(self._close_component, self._evaluator)

    def _resize_actors(self, count: int) -> None:
        while len(self.actors) > count:
            self._close_component(self.actors.pop())
        for index in range(len(self.actors), count):
            with self._watchdog.monitor_call(calls_envs=True):
                recovery_policy = self._create_recovery_policy(f"actor {index}")
                self.actors.append(Actor(self.plan, index, recovery_policy))

    def _close_component(self, component: Actor | Evaluator) -> None:
        with self._watchdog.monitor_call(calls_envs=True, is_interruptible=False):
            component.close()

    def _get_state_dict(self) -> Arrays:
        rng_state = get_global_rng_state() if self._seeds_global_rng else []
        state = {"runner": encode_json([self._segment_count, *rng_state])}
        for actor in self.actors:
            state |= add_prefix(f"actor{actor.index}.", actor.state_dict())
        return state

    def _load_state_dict(self, state: Arrays) -> None:
        for actor in self.actors:
            with self._watchdog.monitor_call(calls_envs=True):
                actor.load_state_dict(strip_prefix(f"actor{actor.index}.", state))
        self._segment_count, *rng_state = decode_json(state["runner"])
        if rng_state and self._seeds_global_rng:
            set_global_rng_state(rng_state)
