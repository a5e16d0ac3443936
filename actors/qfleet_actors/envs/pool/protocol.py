"""The shared memory and the messages between an environment pool and its workers."""

import math
import mmap
import os
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from qfleet_core.data.messages import Stats
from qfleet_core.settings import EnvSettings
from qfleet_core.specs import EnvironmentSpec

# The request to step, and its reply if nothing happened that shared memory does not hold. Every
# other message is pickled: a request is a method name and arguments, and a reply starts with a
# `ReplyKind`.
EMPTY_MESSAGE = b""
ARRAY_ALIGNMENT_BYTES = 64


class ReplyKind(Enum):
    """What a worker's message holds. Only `RESULT` and `ERROR` complete a request."""

    RESULT = auto()
    ERROR = auto()
    HEARTBEAT = auto()
    ENV_FAILURE = auto()


class WorkerSetup(NamedTuple):
    """What a worker creates its environments from.

    Attributes:
        settings: The `env.*` settings.
        registration: Gymnasium's entry for `env.id` in the pool's process, if there is one.
        options: Keyword arguments of `create_batched_env`.
        credentials: The strings that its messages must not show.
    """

    settings: EnvSettings
    registration: Any
    options: dict[str, Any]
    credentials: set[str]


class BatchDescription(NamedTuple):
    """The attributes of a worker's `BatchedEnv`, and whether it is a `VectorEnv`."""

    env_count: int
    spec: EnvironmentSpec
    max_episode_steps: int | None
    is_same_step: bool
    is_vector: bool


class StepDetails(NamedTuple):
    """The parts of a step's result that are not in shared memory.

    Attributes:
        final_infos: The numeric `info` of each episode that ended, by index within the worker.
        failed: As in `StepResult`.
        final_leaves: As in `StepResult`.
    """

    final_infos: dict[int, Stats]
    failed: np.ndarray | None
    final_leaves: list[np.ndarray] | None


class SharedArrays:
    """The actions and results of the environments `rows`, of `env_count` in the file `descriptor`.

    Attributes:
        leaves: The observations' leaves and, for discrete actions, the flat masks.
    """

    def __init__(
        self, descriptor: int, spec: EnvironmentSpec, env_count: int, rows: slice = slice(None)
    ) -> None:
        layout: list[tuple[Any, tuple[int, ...]]] = [
            (spec.action.dtype, spec.action.shape),
            (np.float64, ()),
            (np.int64, ()),
            *[(bool, ())] * 3,
            *((leaf.dtype, leaf.shape) for leaf in spec.observations),
        ]
        if spec.action.choice_counts:
            layout.append((bool, (sum(spec.action.choice_counts),)))
        offsets = [0]
        for dtype, shape in layout:
            byte_count = np.dtype(dtype).itemsize * env_count * math.prod(shape)
            offsets.append(offsets[-1] + byte_count + -byte_count % ARRAY_ALIGNMENT_BYTES)
        # A full /dev/shm is then an error here, and not a bus error in a later write.
        os.posix_fallocate(descriptor, 0, offsets[-1])
        memory = mmap.mmap(descriptor, offsets[-1])
        arrays = [
            np.ndarray((env_count, *shape), dtype, memory, offset)[rows]
            for (dtype, shape), offset in zip(layout, offsets, strict=False)
        ]
        self.actions, self.reward, self.lives = arrays[:3]
        self.terminated, self.truncated, self.is_active = arrays[3:6]
        self.leaves = arrays[6:]
