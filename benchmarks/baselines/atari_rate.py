"""Steps per second of Stable-Baselines3's DQN on Pong: batch 32, an update every 4 steps."""

from harness import measure_rate, run_script
from models import build_model

STEPS_PER_CALL = 100


def measure_step_rate(seconds: float) -> dict[str, float]:
    model = build_model(
        "sb3", "dqn", "ALE/Pong-v5", seed=0, buffer_size=20_000, learning_starts=STEPS_PER_CALL
    )

    def train_model() -> None:
        model.learn(STEPS_PER_CALL, reset_num_timesteps=False)

    model.learn(2 * STEPS_PER_CALL)
    return {"rate": measure_rate(train_model, seconds, STEPS_PER_CALL)}


if __name__ == "__main__":
    run_script(measure_step_rate)
