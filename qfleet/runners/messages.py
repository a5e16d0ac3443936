"""What a runner tells the driver."""

import os
import socket
from dataclasses import dataclass, field
from enum import StrEnum

from qfleet.storage.checkpoints import TrainingState
from qfleet_core.data.evaluation import Evaluation
from qfleet_core.data.messages import Stats


class Role(StrEnum):
    """The kinds of component. The values appear in `status.json` and as Prometheus labels."""

    ACTOR = "actor"
    BUFFER = "shard"
    LEARNER = "learner"
    EVALUATOR = "evaluator"
    COORDINATOR = "coordinator"  # Only on Ray. It reports no status.


@dataclass
class WorkerStatus:
    """The latest report of one component.

    Attributes:
        role: Its kind.
        index: Its index among those of its kind.
        stats: Its metrics.
        pid: Its process id, or 0 if the process has ended.
        node: The machine that it runs on.
        generation: Higher than that of any process that it replaced.
        env_failures: The tracebacks of its environments' failures since its previous report.
    """

    role: Role
    index: int
    stats: Stats
    pid: int = field(default_factory=os.getpid)
    node: str = field(default_factory=socket.gethostname)
    generation: int = 0
    env_failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class EvaluationFinished:
    """The evaluation that `Runner.start_evaluation` began is complete."""

    evaluation: Evaluation


@dataclass(frozen=True)
class CheckpointDue:
    """`checkpoint.seconds` have passed, and `state` is what to save."""

    state: TrainingState


type RunnerEvent = EvaluationFinished | CheckpointDue
