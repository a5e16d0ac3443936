"""Gradient updates per second of SBX or Stable-Baselines3, without environment steps."""

from functools import partial

from harness import run_script, serve_measurements
from models import build_model

PPO_ENV_COUNT = 4
PPO_ROLLOUT_STEPS = 2048
PPO_EPOCHS = 10
DQN_CAPACITY = 10_000
DQN_UPDATES_PER_CALL = 16


def serve_update_rate(
    library: str, algorithm: str, hidden_sizes: list[int], batch_size: int
) -> None:
    """Time the library's own `train`, which includes sampling or minibatching."""
    build = partial(build_model, library, algorithm, "CartPole-v1", seed=0, net_arch=hidden_sizes)
    if algorithm == "ppo":
        model = build(
            n_envs=PPO_ENV_COUNT,
            n_steps=PPO_ROLLOUT_STEPS // PPO_ENV_COUNT,
            n_epochs=PPO_EPOCHS,
            batch_size=batch_size,
        )
        model.learn(PPO_ROLLOUT_STEPS)
        serve_measurements(model.train, PPO_EPOCHS * PPO_ROLLOUT_STEPS // batch_size)
    else:
        model = build(buffer_size=DQN_CAPACITY, learning_starts=DQN_CAPACITY)
        model.learn(DQN_CAPACITY)  # This only fills the buffer.
        # Both libraries read the loss before they return, which waits for JAX to finish.
        train = partial(model.train, gradient_steps=DQN_UPDATES_PER_CALL, batch_size=batch_size)
        serve_measurements(train, DQN_UPDATES_PER_CALL)


if __name__ == "__main__":
    run_script(serve_update_rate)
