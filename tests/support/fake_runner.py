"""A `Runner` without components, for tests of the driver and the reporter."""

import numpy as np

from qfleet.runners.base import Runner
from qfleet.runners.messages import CheckpointDue, EvaluationFinished, Role, WorkerStatus
from qfleet.storage.checkpoints import TrainingState
from qfleet_core.data.evaluation import Episode, EpisodeLog, Evaluation
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.weights import Weights

STEPS_PER_ITERATION = 1000
UPDATES_PER_ITERATION = 10
STEPS_PER_EPISODE = 100


class FakeRunner(Runner):
    """Each `advance` finishes the evaluation, if there is one, or else runs one iteration.

    Attributes:
        eval_returns: The results of the next evaluations of the newest weights. After them, each
            result is 0. Weights that were evaluated before get their `true_returns`.
        true_returns: By version. The default is the first result.
        eval_deviation: The standard deviation of each evaluation's returns.
        eval_step_count: The environment steps of each evaluation episode.
        checkpoint_steps: The values of `env_steps` at which `advance` returns `CheckpointDue`.
        callbacks: By `env_steps`, functions that `advance` calls after the iteration.
        evaluation_steps: The value of `env_steps` at the first evaluation of each version so far.
    """

    def __init__(self, plan):
        super().__init__(plan, initial_state=None)
        self.eval_returns = []
        self.true_returns = {}
        self.eval_deviation = 0.0
        self.eval_step_count = 1
        self._evaluated_versions = set()
        self.checkpoint_steps = []
        self.callbacks = {}
        self.evaluation_steps = []
        self._iteration_count = 0
        self._evaluation = None
        self._is_drained = False

    @property
    def env_steps(self):
        return self._iteration_count * STEPS_PER_ITERATION

    @property
    def update_count(self):
        return self._iteration_count * UPDATES_PER_ITERATION

    @property
    def is_evaluating(self):
        return self._evaluation is not None

    @property
    def is_drained(self):
        return self._is_drained

    def start(self, stop_request):
        pass

    def advance(self):
        if evaluation := self._evaluation:
            self._evaluation = None
            return EvaluationFinished(self._complete_evaluation(evaluation))
        self._iteration_count += 1
        if callback := self.callbacks.get(self.env_steps):
            callback()
        if self.env_steps in self.checkpoint_steps:
            return CheckpointDue(self._get_state())
        return None

    def start_evaluation(self, evaluation=None):
        config = self.plan.config
        periodic = Evaluation(self.get_weights(), config.eval.episodes, config.stop.return_)
        self._evaluation = evaluation or periodic

    def start_draining(self):
        self._is_drained = True

    def stop_training(self):
        self._evaluation = None
        return self._get_state()

    def get_weights(self):
        """Return weights whose only value is their version."""
        return Weights(self.update_count, np.float32([self.update_count]))

    def get_shard_callers(self):
        return []

    def get_worker_statuses(self):
        actor_stats = {"env_steps": self.env_steps, "episodes": self.env_steps // STEPS_PER_EPISODE}
        return [
            WorkerStatus(Role.ACTOR, 0, actor_stats),
            WorkerStatus(Role.LEARNER, 0, {"updates": self.update_count}),
        ]

    def close(self):
        pass

    def _get_state(self):
        return TrainingState(LearnerState(self.get_weights()))

    def _complete_evaluation(self, evaluation):
        """Fill in its episodes, which confirm `stop.return` if they reach it."""
        version = evaluation.weights.version
        if version in self._evaluated_versions:
            mean_return = self.true_returns[version]
        else:
            mean_return = self.eval_returns.pop(0) if self.eval_returns else 0.0
            self.true_returns.setdefault(version, mean_return)
            self._evaluated_versions.add(version)
            self.evaluation_steps.append(self.env_steps)
        count = evaluation.episode_count + evaluation.episode_count % 2
        returns = [mean_return + self.eval_deviation * (-1) ** index for index in range(count)]
        episodes = [Episode(0, episode_return, {}) for episode_return in returns]
        evaluation.is_confirmation = True
        evaluation.log = EpisodeLog(
            episodes, [list(range(count))], step_count=self.eval_step_count * count
        )
        return evaluation
