"""Steady-state environment steps per second of RLlib's DQN on CartPole."""

import time

import numpy as np
import ray
import torch
from harness import WARMUP_CALLS, run_script
from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig


def create_config(
    hidden_sizes: list[int], batch_size: int, replay_ratio: float, env_count: int
) -> DQNConfig:
    """Configure a double, dueling, prioritized DQN."""
    return (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(
            # DQN waits for its runners, so remote ones would add transport and no overlap.
            num_env_runners=0,
            num_envs_per_env_runner=env_count,
            gym_env_vectorize_mode="vector_entry_point",
            # One batch's worth of steps per rollout: fewer, longer rollouts cost less.
            rollout_fragment_length=max(1, round(batch_size / (replay_ratio * env_count))),
        )
        .training(
            double_q=True,
            dueling=True,
            n_step=1,
            train_batch_size_per_learner=batch_size,
            training_intensity=replay_ratio,
        )
        .rl_module(
            model_config={
                "fcnet_hiddens": hidden_sizes,
                "fcnet_activation": "relu",
                "head_fcnet_hiddens": [],
            }
        )
    )


def run_iteration(algorithm: Algorithm) -> np.ndarray:
    """Return the time and the total counts of steps and sampled transitions afterwards."""
    result = algorithm.train()
    steps = result["env_runners"]["num_env_steps_sampled_lifetime"]
    sampled_count = algorithm.local_replay_buffer.get_sampled_timesteps()
    return np.array([time.perf_counter(), steps, sampled_count])


def measure_step_rate(
    hidden_sizes: list[int], batch_size: int, replay_ratio: float, env_count: int, seconds: float
) -> dict[str, float]:
    """Train for about `seconds` after learning starts. Return the rate and the actual ratio."""
    torch.set_flush_denormal(True)
    ray.init(address="local", include_dashboard=False)
    try:
        algorithm = create_config(hidden_sizes, batch_size, replay_ratio, env_count).build_algo()
        # An iteration is at least 1,000 steps, and learning starts after the first 1,000.
        for _ in range(WARMUP_CALLS):
            start = run_iteration(algorithm)
        elapsed = 0.0
        while elapsed < seconds:
            elapsed, steps, sampled_count = run_iteration(algorithm) - start
        algorithm.stop()
    finally:
        ray.shutdown()
    return {"rate": steps / elapsed, "replay_ratio": sampled_count / steps}


if __name__ == "__main__":
    run_script(measure_step_rate)
