"""The evaluator, which runs episodes with greedy or sampled actions."""

import math
import time
import zlib
from collections.abc import Collection, Generator

import numpy as np
import torch

from qfleet_actors.collector import TrajectoryCollector
from qfleet_actors.envs.pool.environment_pool import create_parallel_envs
from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_actors.envs.vector_adapter import VectorEnvAdapter
from qfleet_actors.inference import InferenceDevice, RecurrentStep, select_actor_gpu
from qfleet_core.algorithms.base import build_network
from qfleet_core.data.evaluation import CONFIRMATION_EPISODES, Episode, Evaluation
from qfleet_core.data.weights import Weights
from qfleet_core.errors import RunError
from qfleet_core.optim.flat_weights import FlatWeights
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.retry import ConsecutiveFailureCounter

DEFAULT_MAX_EPISODE_STEPS = 10_000
MAX_EVALUATION_ENVS = 25
# The actors' seeds are below this range.
MIN_SEED = 2**30 + 2**29
MAX_SEED = 2**31 - 2**16
STEPS_BETWEEN_YIELDS = 32
MAX_SECONDS_BETWEEN_YIELDS = 0.25

# Yields after each bounded amount of work, so that its caller can interrupt it.
type EvaluationTask = Generator[None, None, Evaluation]


class Evaluator:
    """Evaluates weights on its own environments, which use `eval.kwargs`.

    Args:
        config: The run's settings.
        spec: The environment's spaces.
        rng: The source of episode seeds.
        first_env_index: The run-wide index of its first environment.
        recovery_policy: Handles failures of its environments. By default they are rebuilt.
        max_env_count: An upper limit on its number of environments.
        device_name: Where it runs the network.
        private_generators: As in `create_batched_env`.

    Attributes:
        max_episode_steps: The step at which it truncates an episode.
        is_sampled: Whether `step_envs` samples its actions.
    """

    def __init__(
        self,
        config: Config,
        spec: EnvironmentSpec,
        rng: np.random.Generator,
        first_env_index: int = 0,
        recovery_policy: RecoveryPolicy | None = None,
        max_env_count: int = MAX_EVALUATION_ENVS,
        device_name: str = "cpu",
        private_generators: Collection[str] = (),
    ) -> None:
        self.config = config
        device_name = select_actor_gpu(device_name, 0, config.learner.count)
        self._inference = inference = InferenceDevice(config, spec, device_name)
        with inference.activate_stream():
            self.network = build_network(config, spec).eval().to(device_name)
            self.flat_weights = FlatWeights(self.network)
            self._select_action = inference.executor.wrap_function(
                self.network.select_greedy_action
            )
            self._sample_action = inference.executor.wrap_function(self.network.sample_action)
            self._run_recurrent_step = RecurrentStep(self.network, inference.executor)
        self.is_sampled = False
        self._action_size = spec.action.size
        self._rng = rng
        self._failed_batches = ConsecutiveFailureCounter()
        has_target = config.stop.return_ is not None
        max_episodes = CONFIRMATION_EPISODES if has_target else config.eval.episodes
        # No more than an actor has, because users lower `actors.envs` for expensive environments.
        env_count = min(max_episodes, config.actors.envs, max_env_count)
        self.envs = create_parallel_envs(
            config,
            config.eval_env,
            env_count,
            first_env_index,
            recovery_policy or RecoveryPolicy(),
            private_generators=private_generators,
        )
        # A VectorEnv steps all its environments anyway. A worker for each also makes them parallel.
        is_parallel = (
            isinstance(self.envs, VectorEnvAdapter) or (config.actors.workers or 0) >= env_count
        )
        self._parallel_count = self.envs.env_count if is_parallel else 1
        self.collector = TrajectoryCollector(self.envs, spec, config.env, STEPS_BETWEEN_YIELDS)
        self.max_episode_steps = (
            config.eval.max_steps or self.envs.max_episode_steps or DEFAULT_MAX_EPISODE_STEPS
        )

    def create_evaluation(self, weights: Weights) -> Evaluation:
        """Return a periodic evaluation of `weights` that has not started."""
        config = self.config
        return Evaluation(
            weights,
            config.eval.episodes,
            config.stop.return_,
            is_periodic=True,
            is_sampled=config.eval.always_samples,
        )

    def run_evaluation(self, evaluation: Evaluation) -> EvaluationTask:
        """Run all remaining episodes of `evaluation`, which is updated in place and returned."""
        while evaluation.remaining_episodes:
            yield from self.run_episode_batch(evaluation)
        return evaluation

    def run_episode_batch(self, evaluation: Evaluation) -> EvaluationTask:
        """Add at most one episode per environment to `evaluation`, and return it.

        With one episode each, short episodes are not overrepresented.

        Raises:
            RunError: If a return is not finite, or all environments fail in several batches.
        """
        with self._inference.activate_stream():
            self.flat_weights.load_weights(evaluation.weights)
        self.is_sampled = evaluation.log.is_sampled = evaluation.is_sampled
        if batch_size := evaluation.choose_batch_size(self.envs.env_count, self._parallel_count):
            yield from self._run_one_episode_each(evaluation, batch_size)
            evaluation.update_stage()
        else:
            evaluation.has_ended_early = True
        return evaluation

    def reset_envs(self) -> None:
        """Start a new episode in every environment, with new seeds."""
        self.collector.reset(int(self._rng.integers(MIN_SEED, MAX_SEED)))

    def step_envs(self) -> None:
        """Take one step in every active environment."""
        collector = self.collector
        if collector.is_full:
            collector.start_next_segment()
        with torch.inference_mode(), self._inference.activate_stream():
            observation = self._inference.load_observation(collector.trajectory, collector.time)
            observation, next_state = self._run_recurrent_step(observation)
            if self.is_sampled:
                shape = (self.envs.env_count, self._action_size)
                noise = torch.from_numpy(self._rng.standard_normal(shape, np.float32))
                action = self._sample_action(observation, noise)
            else:
                action = self._select_action(observation)
        collector.step(action.numpy(), next_state=next_state)

    def close(self) -> None:
        """Close the environments."""
        self.envs.close()

    def _run_one_episode_each(self, evaluation: Evaluation, env_count: int) -> Generator[None]:
        """Log one episode of each of the first `env_count` environments, unless time runs out."""
        collector = self.collector
        log = evaluation.log
        start_time = yield_time = time.monotonic()
        deadline = start_time + evaluation.hard_limit_seconds - log.seconds
        running = set(range(env_count))
        episodes: dict[int, Episode] = {}
        step_count = 0
        self.reset_envs()
        self.envs.active_indices = running
        checksums = {index: self._compute_observation_checksum(index, 0) for index in running}
        for length in range(1, self.max_episode_steps + 1):
            self.step_envs()
            step_count += len(running)
            if collector.failed is not None:
                running -= set(collector.failed.nonzero()[0].tolist())
            for episode in collector.pop_finished_episodes():
                if (index := episode.env_index) in running:
                    running.remove(index)
                    episodes[index] = episode
                    checksum = checksums[index] + length
                    checksums[index] = self._compute_observation_checksum(index, checksum)
            if not running:
                break
            now = time.monotonic()
            if now > deadline:
                evaluation.has_ended_early = True  # The episodes that ended are the short ones.
                return
            if collector.is_full or now > yield_time + MAX_SECONDS_BETWEEN_YIELDS:
                yield_time = now
                yield
        for index in running:
            episodes[index] = Episode(index, float(collector.episode_returns[index]), {})
        batch = [episodes[index] for index in sorted(episodes)]
        self._check_batch(batch)
        log.episodes += batch
        log.batch_checksums.append(
            [hash((checksums[episode.env_index], episode.episode_return)) for episode in batch]
        )
        log.cut_count += len(running)
        log.failed_count += env_count - len(batch)
        log.step_count += step_count
        log.seconds += time.monotonic() - start_time

    def _compute_observation_checksum(self, env_index: int, checksum: int) -> int:
        for stack in self.collector.trajectory.get_observations(self.collector.time).values():
            checksum = zlib.crc32(stack[env_index, -1].tobytes(), checksum)
        return checksum

    def _check_batch(self, episodes: list[Episode]) -> None:
        if episodes:
            self._failed_batches.reset()
        else:
            self._failed_batches.record_failure("evaluation", self.envs.recovery_policy.last_cause)
        for episode in episodes:
            if not math.isfinite(episode.episode_return):
                raise RunError(f"a reward is {episode.episode_return} in the evaluator")


def run_to_completion(task: EvaluationTask) -> Evaluation:
    """Run `task` without interruption, and return its result."""
    while True:
        try:
            next(task)
        except StopIteration as stop:
            return stop.value
