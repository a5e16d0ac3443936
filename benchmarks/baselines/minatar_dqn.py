"""The greedy score of Stable-Baselines3's DQN after a time, with MinAtar's published settings."""

import math
from typing import Any

import torch
from harness import run_script
from models import build_model
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from time_to_score import CONFIRMATION_EPISODES, ScoreCallback, compute_greedy_return

TOTAL_STEPS = 5_000_000
SEED = 1
EVALUATION_SEED = 10**6


class MinAtarEncoder(BaseFeaturesExtractor):
    """The published convolution, on a flattened 10×10 grid."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, features_dim=16 * 8 * 8)
        self.convolution = torch.nn.Conv2d(space.shape[0] // 100, 16, 3)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        image = observation.view(len(observation), 10, 10, -1).permute(0, 3, 1, 2)
        return self.convolution(image).relu().flatten(1)


def measure_score(env_id: str, seconds: float) -> dict[str, Any]:
    """Train on one thread for `seconds`. The score that it reaches becomes qfleet's target."""
    torch.set_num_threads(1)
    model = build_model(
        "sb3",
        "dqn",
        env_id,
        SEED,
        net_arch=[128],
        policy_kwargs={
            "features_extractor_class": MinAtarEncoder,
            "optimizer_class": torch.optim.RMSprop,
            "optimizer_kwargs": {"alpha": 0.95, "centered": True, "eps": 0.01},
        },
        learning_rate=2.5e-4,
        buffer_size=100_000,
        learning_starts=5_000,
        batch_size=32,
        train_freq=1,
        target_update_interval=1_000,
        exploration_fraction=100_000 / TOTAL_STEPS,
        exploration_final_eps=0.1,
    )
    model.learn(TOTAL_STEPS, callback=ScoreCallback(env_id, math.inf, TOTAL_STEPS, SEED, seconds))
    score = compute_greedy_return(model, env_id, CONFIRMATION_EPISODES, EVALUATION_SEED)
    return {"env_steps": model.num_timesteps, "score": round(score, 2)}


if __name__ == "__main__":
    run_script(measure_score)
