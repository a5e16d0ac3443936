"""The Ray actor that runs the `Evaluator`."""

from typing import Any

from qfleet.runners.messages import Role
from qfleet.runners.ray.messages import Command
from qfleet.runners.ray.workers.base import EnvWorker
from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_core.data.evaluation import Evaluation
from qfleet_core.data.weights import Weights
from qfleet_core.errors import Interrupted
from qfleet_core.run_plan import RandomStream


class EvaluatorWorker(EnvWorker):
    """Runs one batch of episodes per call. The supervisor keeps the evaluation between calls."""

    role = Role.EVALUATOR
    globals_stream = RandomStream.EVALUATOR_GLOBALS
    interrupting_commands: tuple[Command, ...] = (Command.CLOSE,)
    heartbeat_fetches_weights = False

    def run_episode_batch(self, evaluation: Evaluation | None) -> Evaluation | None:
        """Run at most one episode per environment.

        Args:
            evaluation: The evaluation to continue. Default: a periodic one of the coordinator's
                weights.

        Returns:
            The evaluation so far, or None if there are no weights or a command interrupted it.
        """
        from qfleet_actors.evaluator import run_to_completion

        if not evaluation:
            weights = self._fetch_weights()
            if not weights:
                return None
            evaluation = self._evaluator.create_evaluation(weights)
        is_periodic = evaluation.is_periodic
        self.interrupting_commands = (
            (Command.CLOSE, Command.STOP) if is_periodic else (Command.CLOSE,)
        )
        try:
            evaluation = run_to_completion(self._evaluator.run_episode_batch(evaluation))
        except Interrupted:
            return None
        if self._env_failures:
            self._synchronize(blocking=True)
        return evaluation

    @property
    def _device_name(self) -> str:
        # It reserves nothing, so on a shared cluster it must not take a GPU.
        return self._plan.actor_device if self._context.is_private else "cpu"

    def _open_envs(
        self, recovery_policy: RecoveryPolicy, uses_single_env: bool = False, **options: Any
    ) -> None:
        from qfleet_actors.evaluator import MAX_EVALUATION_ENVS, Evaluator

        plan = self._plan
        self._evaluator = Evaluator(
            plan.config,
            plan.spec,
            plan.create_rng(RandomStream.EVALUATION, self._context.generation),
            plan.evaluator_first_env_index,
            recovery_policy,
            max_env_count=1 if uses_single_env else MAX_EVALUATION_ENVS,
            device_name=self._device_name,
        )
        self._env_cleanup.callback(self._evaluator.close)

    def _fetch_weights(self) -> Weights | None:
        self._weights = None
        self._synchronize(blocking=True, fetch_weights=True, long_poll=True)
        return self._weights
