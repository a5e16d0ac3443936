"""The resolved description of a run, from which every actor, buffer and learner builds itself."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, cast

import numpy as np

from qfleet_core.sequence_spec import SequenceSpec
from qfleet_core.settings import BufferType, Config
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.serialization import Arrays

MIN_WAITING_SECONDS = 0.001
# Further actors run their network on the CPU.
MAX_ACTORS_PER_GPU = 4


class RandomStream(Enum):
    """The independent random streams of a run. Changing a value changes every seeded result."""

    POLICY = "policy"
    ENVIRONMENTS = "environments"
    EVALUATION = "evaluation"
    SHARD = "shard"
    LEARNER = "learner"
    # These seed the global generators of `random` and `np.random`, in one process each.
    LOCAL_GLOBALS = "globals"
    ACTOR_GLOBALS = "actor globals"
    EVALUATOR_GLOBALS = "evaluator globals"
    LEARNER_GLOBALS = "learner globals"


@dataclass(frozen=True)
class ResumeState:
    """The counters from which a resumed run, or a replacement worker, starts.

    Attributes:
        env_steps: Environment steps taken by all actors.
        updates: Updates made by the learner.
        progress: The position of the schedules, from 0 to 1.
        seconds: Training time.
        episodes: Episodes finished by all actors.
        restarts: Workers and environments that were replaced.
        attempt: The number of times that this worker was replaced without making progress.
    """

    env_steps: int = 0
    updates: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    episodes: int = 0
    restarts: int = 0
    attempt: int = 0


class EnvCall(NamedTuple):
    """A call of a training environment's method. Its `arguments` are JSON values."""

    method_name: str
    arguments: list[Any]


class StepTime(NamedTuple):
    """The elapsed time of an environment's typical step, and its own CPU time within that."""

    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def is_waiting(self) -> bool:
        """Whether the step mostly waits, as for another process or a server."""
        return self.wall_seconds >= max(MIN_WAITING_SECONDS, 2 * self.cpu_seconds)


@dataclass(frozen=True)
class ShardPlan:
    """The sizes of each replay shard.

    Attributes:
        frame_capacity: Frames in its ring. It exceeds its share of `replay.capacity`, because a
            segment repeats a few frames of its neighbors.
        warmup: Transitions, or sequences, that it needs before it returns a sample.
        batches_per_sample: Batches in one sample.
        max_bytes: Its memory limit.
        expected_bytes: Its estimated memory use when it is full.
    """

    frame_capacity: int
    warmup: int
    batches_per_sample: int
    max_bytes: int
    expected_bytes: int

    def scale_sizes(self, factor: float) -> ShardPlan:
        """Return the sizes of a shard that holds `factor` times as much."""
        return ShardPlan(
            frame_capacity=math.ceil(self.frame_capacity * factor),
            warmup=math.ceil(self.warmup * factor),
            batches_per_sample=self.batches_per_sample,
            max_bytes=math.ceil(self.max_bytes * factor),
            expected_bytes=math.ceil(self.expected_bytes * factor),
        )


@dataclass
class RunPlan:
    """A config in which the planner has filled in every count, and what it derived from it.

    Attributes:
        config: The settings. Components read those that can change during a run on each use.
        spec: The environment's spaces.
        shard: The sizes of each replay shard, or None if the algorithm uses no replay.
        start: The counters to start from.
        initial_actor_count: `actors.count` when the run started.
        is_elastic: Whether the run may add actors when the cluster grows.
        has_default_shard_count: Whether shards may be added when actors are.
        learner_shares_actor_cores: Whether the learner's threads run on the cores of the actors,
            which then mostly wait for the rate limiter.
        global_generators: The global generators that the environment draws from.
        auto_learner_device: What `learner.device=auto` stands for.
        actor_device: The resolved `actors.device`.
        gpu_count: The GPUs of the machine or the cluster.
        update_bytes: The estimated memory that a learner needs on its device, without a cache.
        step_time: That of the environment, from which defaults were chosen.
        has_env_thread_pool: Whether `actors.workers` are threads of the environment.
        env_worker_bytes: The memory of one environment worker, without its environments.
        env_instance_bytes: The memory of one instance of the environment.
        seed_fault: As in `EnvironmentProfile`.
        env_calls: What callbacks have asked of the training environments so far, in order.
        demonstrations: The stored form of the run's `Demonstrations`. Only learners get them.
    """

    config: Config
    spec: EnvironmentSpec
    shard: ShardPlan | None = None
    start: ResumeState = ResumeState()
    initial_actor_count: int = 1
    is_elastic: bool = False
    has_default_shard_count: bool = False
    learner_shares_actor_cores: bool = False
    global_generators: frozenset[str] = frozenset()
    auto_learner_device: str = "cpu"
    actor_device: str = "cpu"
    gpu_count: int = 0
    update_bytes: int = 0
    step_time: StepTime = field(default_factory=StepTime)
    has_env_thread_pool: bool = False
    env_worker_bytes: int = 0
    env_instance_bytes: int = 0
    seed_fault: str | None = None
    env_calls: tuple[EnvCall, ...] = ()
    demonstrations: Arrays = field(default_factory=dict)

    @property
    def buffer_type(self) -> BufferType:
        """The kind of experience buffer that the algorithm uses."""
        return self.config.algorithm.buffer_type

    @property
    def actor_count(self) -> int:
        """The number of actors that the run should have now."""
        return cast(int, self.config.actors.count)

    @property
    def env_count(self) -> int:
        """The number of environments in all actors together."""
        return self.actor_count * self.config.actors.envs

    @property
    def worker_process_count(self) -> int:
        """The number of processes in each actor's environment pool."""
        return 0 if self.has_env_thread_pool else self.config.actors.workers or 0

    @property
    def segment_length(self) -> int:
        """The number of steps of each environment in one message from an actor."""
        return cast(int, self.config.actors.segment)

    @property
    def replay_spec(self) -> EnvironmentSpec:
        """The inputs that replay stores: a step's or, for a recurrent network, a sequence's."""
        length = self.config.replay_sequence_length
        if not length:
            return self.spec
        return SequenceSpec(
            self.spec.observations,
            self.spec.action,
            step_spec=self.spec,
            burn_in=self.config.get_value("algorithm.burn_in"),
            length=length,
        )

    @property
    def steps_per_replay_item(self) -> int:
        """The transitions in each item that a shard stores and samples."""
        return self.config.replay_sequence_length or 1

    @property
    def buffer_count(self) -> int:
        """The number of replay shards, or 1 for an on-policy queue."""
        return cast(int, self.config.replay.shards) if self.buffer_type.is_replay else 1

    @property
    def learner_threads(self) -> int:
        """The number of torch threads in each learner."""
        return cast(int, self.config.learner.threads)

    @property
    def learner_device(self) -> str:
        """`cpu`, `cuda` or `cuda:N`."""
        device = self.config.learner.device
        return self.auto_learner_device if device == "auto" else device

    @property
    def private_generators(self) -> frozenset[str]:
        """The global generators of which each instance needs its own stream, to be repeatable."""
        return self.global_generators if self.config.runner == "local" else frozenset()

    @property
    def may_cache_frames(self) -> bool:
        """Whether learners keep replay's large frames on their device, if there is room."""
        is_enabled = self.config.learner.frame_cache
        if is_enabled is None:
            is_enabled = self.learner_device != "cpu"
        return is_enabled and self.buffer_type.is_replay and bool(self.spec.compressed_inputs)

    @property
    def frame_cache_bytes(self) -> int:
        """The memory of one learner's frame cache."""
        spec = self.replay_spec
        frame_bytes = sum(spec.inputs[name].nbytes for name in spec.compressed_inputs)
        frame_capacity = cast(ShardPlan, self.shard).frame_capacity
        return frame_bytes * frame_capacity * len(self.get_shard_indices(0))

    def get_shard_indices(self, learner_index: int) -> range:
        """Return the buffers that a learner samples. With a frame cache, they split the shards."""
        learner_count = self.config.learner.count
        if self.may_cache_frames and self.buffer_count % learner_count == 0:
            return range(learner_index, self.buffer_count, learner_count)
        return range(self.buffer_count)

    def get_actor_device(self, actor_index: int) -> str:
        """Return the device on which an actor runs its network."""
        has_gpu_share = actor_index < MAX_ACTORS_PER_GPU * max(self.gpu_count, 1)
        return self.actor_device if has_gpu_share else "cpu"

    @property
    def env_timeout_seconds(self) -> float:
        """The time after which an unresponsive environment is replaced."""
        return self.config.actors.timeout or math.inf

    @property
    def has_unlimited_replay_ratio(self) -> bool:
        """Whether replay has no rate limit, so that the learner never runs out of samples."""
        return self.buffer_type.is_replay and not self.config.replay.ratio

    @property
    def evaluator_first_env_index(self) -> int:
        """The run-wide index of the evaluator's first environment."""
        return self.initial_actor_count * self.config.actors.envs

    def get_first_env_index(self, actor_index: int) -> int:
        """Return the run-wide index of an actor's first environment.

        The evaluator's indices follow those of the initial actors. Actors added later follow it.
        """
        follows_evaluator = actor_index >= self.initial_actor_count
        return (actor_index + follows_evaluator) * self.config.actors.envs

    def apply_changes(self, changes: Mapping[str, Any]) -> None:
        """Apply settings that changed during the run, given by dotted key."""
        for key, value in changes.items():
            self.config.set_value(key, value)

    def is_untrained(self, weights_version: int) -> bool:
        """Return whether weights of this version are still the random initialization."""
        return weights_version <= 0 and not self.config.init

    def compute_progress(self, env_steps: int) -> float:
        """Return the position of the schedules after `env_steps`, from 0 to 1.

        After a resume with more `steps`, schedules slow down but never move backwards.
        """
        start = self.start
        if start.progress == start.env_steps / self.config.steps:
            start = ResumeState()  # Unchanged `steps`: round as an uninterrupted run does.
        fraction = (env_steps - start.env_steps) / max(self.config.steps - start.env_steps, 1)
        return min(1.0, start.progress + (1 - start.progress) * fraction)

    def create_rng(self, stream: RandomStream, index: int = 0) -> np.random.Generator:
        """Return a generator that differs for each seed, `stream`, `index`, resume and restart."""
        stream_id = zlib.crc32(stream.value.encode())
        entropy = [self.config.seed, stream_id, index, self.start.env_steps]
        return np.random.default_rng(entropy + [1] * self.start.attempt)
