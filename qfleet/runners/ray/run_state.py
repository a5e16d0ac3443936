"""The phases of a run on Ray, and the state that outlives every worker."""

from dataclasses import dataclass, field
from enum import IntEnum, auto

from qfleet.config.flattening import FlatConfig
from qfleet.runners.ray.messages import Command
from qfleet.storage.checkpoints import TrainingState
from qfleet_core.data.evaluation import Evaluation


class Phase(IntEnum):
    """The phases in order. A run may skip a phase, but never returns to an earlier one."""

    STARTING = auto()  # Workers are being set up. None starts working before all are ready.
    TRAINING = auto()
    DRAINING = auto()  # `steps` is reached. Learners use the remaining experience.
    STOPPING = auto()  # The supervisor waits for the learner's final state.
    STOPPED = auto()  # Only evaluation continues.
    CLOSING = auto()  # Environments are being closed. No worker is replaced.


_COMMANDS = {
    Phase.STARTING: Command.RUN,
    Phase.TRAINING: Command.RUN,
    Phase.DRAINING: Command.DRAIN,
    Phase.STOPPING: Command.STOP,
    Phase.STOPPED: Command.STOP,
    Phase.CLOSING: Command.CLOSE,
}


@dataclass
class RunState:
    """What the driver process knows about a run. Replacement workers start from it.

    Attributes:
        env_steps: The steps of all actors.
        update_count: The highest update count that any learner has reported.
        training_state: The learner's latest state, or else the one that the run started from.
        phase: The current phase.
        changes: The settings that were changed during the run, by dotted key.
        has_final_state: Whether `training_state` is that of a learner that has finished.
        is_drained: Whether the final state arrived in `Phase.DRAINING`.
        is_evaluation_requested: Whether the evaluator has an evaluation to finish.
        partial_evaluation: That evaluation. A periodic one is None until its first batch has ended.
        lost_episode_count: Its batches that were lost with an evaluator, each of which counts as
            one failed episode.
    """

    env_steps: int = 0
    update_count: int = 0
    training_state: TrainingState | None = None
    phase: Phase = Phase.STARTING
    changes: FlatConfig = field(default_factory=dict)
    has_final_state: bool = False
    is_drained: bool = False
    is_evaluation_requested: bool = False
    partial_evaluation: Evaluation | None = None
    lost_episode_count: int = 0

    @property
    def command(self) -> Command:
        """The command for the workers in this phase."""
        return _COMMANDS[self.phase]

    @property
    def is_acting(self) -> bool:
        """Whether the run needs actors."""
        return self.phase < Phase.DRAINING

    @property
    def is_learning(self) -> bool:
        """Whether the run needs learners and buffers."""
        return self.phase < Phase.STOPPING
