"""Seconds that rl_games needs to reach a MuJoCo score, with its shipped EnvPool settings."""

# ruff: noqa: E402
import time

START_TIME = time.perf_counter()  # Before the other imports, because a user waits for them too.

import tempfile
from importlib import resources
from typing import Any

import envpool
import numpy as np
import torch
import yaml
from harness import run_script

torch.jit.script = lambda function: function  # rl_games needs it, and torch has removed it.

from rl_games.common.algo_observer import DefaultAlgoObserver
from rl_games.torch_runner import Runner

EVALUATION_INTERVAL_STEPS = 50_000
SCREENING_EPISODES = 10
CONFIRMATION_EPISODES = 100


class TrainingEnded(Exception):
    pass


class ScoreObserver(DefaultAlgoObserver):
    """Ends training at `target_score` or after `max_seconds`. Evaluation time is not counted."""

    def __init__(self, env_id: str, target_score: float, seed: int, max_seconds: float) -> None:
        super().__init__()
        self.env_id = env_id
        self.target_score = target_score
        self.max_seconds = max_seconds
        self.next_evaluation_step = EVALUATION_INTERVAL_STEPS
        self.next_seed = (seed + 1) * 1_000_000
        self.evaluation_seconds = 0.0

    def after_print_stats(self, frame: int, epoch_num: int, total_time: float) -> None:
        start_time = time.perf_counter()
        seconds = start_time - START_TIME - self.evaluation_seconds
        is_solved = False
        if frame >= self.next_evaluation_step:
            self.next_evaluation_step += EVALUATION_INTERVAL_STEPS
            is_solved = all(
                self.compute_greedy_return(count) >= self.target_score
                for count in (SCREENING_EPISODES, CONFIRMATION_EPISODES)
            )
        self.evaluation_seconds += time.perf_counter() - start_time
        if is_solved or seconds > self.max_seconds:
            raise TrainingEnded({"is_solved": is_solved, "seconds": seconds, "env_steps": frame})

    def compute_greedy_return(self, episode_count: int) -> float:
        self.next_seed += episode_count + CONFIRMATION_EPISODES
        envs = envpool.make_gymnasium(self.env_id, num_envs=episode_count, seed=self.next_seed)
        observations, _ = envs.reset()
        is_running = np.ones(episode_count, bool)
        returns = np.zeros(episode_count)
        self.algo.set_eval()
        while is_running.any():
            inputs = {"is_train": False, "obs": torch.from_numpy(observations).float()}
            with torch.no_grad():
                actions = self.algo.preprocess_actions(self.algo.model(inputs)["mus"])
            observations, rewards, terminated, truncated, _ = envs.step(actions)
            returns += rewards * is_running
            is_running &= ~(terminated | truncated)
        return float(returns.mean())


def measure_time_to_score(
    env_id: str, target_score: float, seed: int, max_seconds: float, thread_count: int = 2
) -> dict[str, Any]:
    task = env_id.partition("-")[0].lower()
    config_path = resources.files("rl_games") / f"configs/mujoco/{task}_envpool.yaml"
    settings = yaml.safe_load(config_path.read_text())
    settings["params"]["seed"] = seed
    torch.set_num_threads(thread_count)
    with tempfile.TemporaryDirectory() as directory:
        settings["params"]["config"] |= {
            "device": "cpu",
            "torch_compile": False,  # Compiling takes longer than these runs gain from it.
            "train_dir": directory,
            "max_epochs": 10**6,
            "env_config": {"env_name": env_id, "env_type": "gymnasium", "seed": seed},
        }
        runner = Runner(ScoreObserver(env_id, target_score, seed, max_seconds))
        runner.load(settings)
        try:
            runner.run({"train": True})
        except TrainingEnded as end:
            return end.args[0]
    raise RuntimeError("rl_games stopped by itself")


if __name__ == "__main__":
    run_script(measure_time_to_score)
