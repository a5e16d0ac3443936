"""The messages between the supervisor, the coordinator and the workers."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from qfleet.config.flattening import FlatConfig
from qfleet.runners.messages import WorkerStatus
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.weights import Weights
from qfleet_core.run_plan import EnvCall, RunPlan

# Ray's types, for the modules that do not import Ray.
type ActorHandle = Any
type ObjectRef = Any

# The entry of a status's `stats` that holds the seconds since the coordinator received it.
HEARTBEAT_AGE_STAT = "silence"


class Command(Enum):
    """What the supervisor tells all workers to do."""

    RUN = auto()
    DRAIN = auto()  # Actors stop. Learners use the experience that the buffers still allow.
    STOP = auto()  # Only evaluation continues.
    CLOSE = auto()


class Method(StrEnum):
    """The remote methods that the driver calls. Each value is the method's name."""

    SET_UP = auto()
    GET_NODE_ID = auto()
    CLOSE_ENVS = auto()
    # ActorWorker
    COLLECT_EXPERIENCE = auto()
    # EvaluatorWorker
    RUN_EPISODE_BATCH = auto()
    # LearnerWorker
    CREATE_RENDEZVOUS = auto()
    TRAIN_FOR_INTERVAL = auto()
    # BufferServer
    RUN_HEARTBEAT_LOOP = auto()
    APPLY_FUNCTION = auto()
    # Coordinator
    SET_COMMAND = auto()
    SET_CHANGES = auto()
    SET_ENV_CALLS = auto()
    SET_BUFFERS = auto()
    GET_WEIGHTS = auto()
    COLLECT_OVERVIEW = auto()


@dataclass(frozen=True)
class WorkerContext:
    """What every worker and buffer server is set up with.

    Attributes:
        plan: The run's plan.
        index: Its index among those of its role.
        generation: Higher than that of any process that it replaces.
        coordinator: The handle of the `Coordinator`.
        home_directory: The `HOME` to restore, if a private Ray has replaced it.
        is_private: Whether the run has this Ray, and so this machine, to itself.
    """

    plan: RunPlan
    index: int
    generation: int
    coordinator: ActorHandle
    home_directory: str | None = None
    is_private: bool = False


@dataclass(frozen=True)
class WeightsReference:
    """The `Weights` of `version`, as a `reference` into Ray's object store."""

    version: int
    reference: ObjectRef


type PublishedWeights = Weights | WeightsReference


@dataclass(frozen=True)
class BufferDirectory:
    """The buffer servers that accept calls.

    Attributes:
        version: It increases whenever `servers` changes.
        servers: Their handles by index, with None for one that is unavailable.
    """

    version: int = 0
    servers: tuple[ActorHandle | None, ...] = ()


@dataclass(frozen=True)
class SyncRequest:
    """A worker's call to the coordinator. It is also the worker's heartbeat.

    Attributes:
        status: The sender's status.
        new_weights: Weights to publish.
        known_weights_version: Ask for weights that are newer than this. None asks for none.
        known_buffers_version: Ask for a `BufferDirectory` other than this. None asks for none.
        long_poll: Delay the response, up to a timeout, until it has something new.
        known_env_call_count: The length of the sender's `RunPlan.env_calls`.
    """

    status: WorkerStatus
    new_weights: PublishedWeights | None = None
    known_weights_version: int | None = None
    known_buffers_version: int | None = None
    long_poll: bool = False
    known_env_call_count: int = 0


@dataclass(frozen=True)
class SyncResponse:
    """The coordinator's response to a `SyncRequest`.

    Attributes:
        env_steps: The steps of all actors.
        command: The supervisor's latest command.
        changes: All settings that were changed during the run, by dotted key.
        weights: The newest weights, if the request asked for them.
        buffers: The current directory, if the request asked for it.
        new_env_calls: Those of the run's calls that the sender lacks.
    """

    env_steps: int
    command: Command
    changes: FlatConfig
    weights: PublishedWeights | None
    buffers: BufferDirectory | None
    new_env_calls: tuple[EnvCall, ...] = ()


@dataclass(frozen=True)
class RunOverview:
    """What the coordinator reports to the supervisor.

    Attributes:
        env_steps: The steps of all actors.
        statuses: The latest status for each role and index, with its `HEARTBEAT_AGE_STAT`.
        failure_statuses: The statuses with `env_failures` since the previous overview.
    """

    env_steps: int
    statuses: list[WorkerStatus]
    failure_statuses: list[WorkerStatus]


@dataclass(frozen=True)
class IntervalResult:
    """What a learner returns after one sync interval.

    Attributes:
        state: Only learner 0 returns it: once it has made an update, and when it finishes.
        is_finished: Whether the learner has stopped training for good.
    """

    state: LearnerState | None
    is_finished: bool
