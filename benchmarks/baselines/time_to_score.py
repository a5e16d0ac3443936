"""Seconds that SBX or Stable-Baselines3 needs to reach a score, with the Zoo's settings."""

# ruff: noqa: E402
import time

START_TIME = time.perf_counter()  # Before the other imports, because a user waits for them too.

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from harness import run_script
from models import build_model, create_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

# A run may take this many times the Zoo's budget of steps.
BUDGET_MULTIPLIER = 2
EVALUATIONS_PER_BUDGET = 25
UNTUNED_BUDGET = 125_000  # Twice this is about what the time limits allow.
SCREENING_EPISODES = 10
CONFIRMATION_EPISODES = 100


def compute_greedy_return(
    model: BaseAlgorithm, env_id: str, episode_count: int, seed: int
) -> float:
    """Return the mean return of episodes that run as one batch."""
    # SB3's `evaluate_policy` keeps stepping finished environments until the longest episode ends.
    running = {index: create_env(env_id) for index in range(episode_count)}
    observations = np.stack([env.reset(seed=seed + index)[0] for index, env in running.items()])
    reward_sum = 0.0
    normalizer = model.get_vec_normalize_env()
    state = None
    while running:
        inputs = normalizer.normalize_obs(observations) if normalizer else observations
        actions, state = model.predict(inputs, state, deterministic=True)
        for index, env in list(running.items()):
            observations[index], reward, terminated, truncated, _ = env.step(actions[index])
            reward_sum += float(reward)
            if terminated or truncated:
                running.pop(index).close()
    return reward_sum / episode_count


class ScoreCallback(BaseCallback):
    """Stops training at `target_score` or after `max_seconds`. Evaluation time is not counted.

    Args:
        env_id: The environment to evaluate on.
        target_score: The mean greedy return to reach, and then to confirm on new episodes.
        interval_steps: The environment steps between evaluations.
        seed: The run's seed.
        max_seconds: The limit on `training_seconds`.
    """

    def __init__(
        self, env_id: str, target_score: float, interval_steps: int, seed: int, max_seconds: float
    ) -> None:
        super().__init__()
        self.env_id = env_id
        self.target_score = target_score
        self.interval_steps = interval_steps
        self.max_seconds = max_seconds
        self.next_evaluation_step = interval_steps
        self.next_seed = (seed + 1) * 1_000_000  # Far from the training environments' seeds.
        self.evaluation_seconds = 0.0
        self.is_solved = False

    @property
    def training_seconds(self) -> float:
        """The time since the process started, without the time spent evaluating."""
        return time.perf_counter() - START_TIME - self.evaluation_seconds

    def get_result(self) -> dict[str, Any]:
        return {
            "is_solved": self.is_solved,
            "seconds": self.training_seconds,
            "env_steps": self.model.num_timesteps,
        }

    def _reaches_target(self, episode_count: int) -> bool:
        start_time = time.perf_counter()
        mean_return = compute_greedy_return(self.model, self.env_id, episode_count, self.next_seed)
        self.next_seed += episode_count
        self.evaluation_seconds += time.perf_counter() - start_time
        return mean_return >= self.target_score

    def _on_rollout_start(self) -> None:
        # An update has just ended, so new weights are evaluated without waiting for a rollout.
        if self.model.num_timesteps >= self.next_evaluation_step:
            self.next_evaluation_step += self.interval_steps
            is_candidate = self._reaches_target(SCREENING_EPISODES)
            self.is_solved = is_candidate and self._reaches_target(CONFIRMATION_EPISODES)

    def _on_step(self) -> bool:
        return not self.is_solved and self.training_seconds < self.max_seconds


def create_linear_schedule(initial_value: float) -> Callable[[float], float]:
    """Map the remaining fraction of the run to a value that reaches zero after one budget."""
    return lambda remaining: initial_value * max(0.0, 1 - (1 - remaining) * BUDGET_MULTIPLIER)


def load_zoo_settings(algorithm: str, env_id: str) -> tuple[int, dict[str, Any]]:
    """Return the Zoo's budget and settings. Schedules keep their rate in the longer run."""
    settings = yaml.safe_load(Path(__file__).with_name("zoo.yaml").read_text())[algorithm][env_id]
    for name in settings.pop("anneal", []):
        settings[name] = create_linear_schedule(settings[name])
    if "exploration_fraction" in settings:
        settings["exploration_fraction"] /= BUDGET_MULTIPLIER
    return settings.pop("budget"), settings


def measure_time_to_score(
    library: str,
    algorithm: str,
    env_id: str,
    target_score: float,
    seed: int,
    max_seconds: float,
    is_tuned: bool = True,
) -> dict[str, Any]:
    """Train until the score is confirmed, or until the limit on steps or seconds."""
    budget, settings = load_zoo_settings(algorithm, env_id) if is_tuned else (UNTUNED_BUDGET, {})
    model = build_model(library, algorithm, env_id, seed, **settings)
    interval_steps = budget // EVALUATIONS_PER_BUDGET
    callback = ScoreCallback(env_id, target_score, interval_steps, seed, max_seconds)
    model.learn(BUDGET_MULTIPLIER * budget, callback=callback)
    return callback.get_result()


if __name__ == "__main__":
    run_script(measure_time_to_score)
