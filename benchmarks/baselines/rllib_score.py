"""Seconds that RLlib needs to reach a score, with the Zoo's settings translated to its own."""

import math
from typing import Any

import numpy as np
import ray
import torch
from harness import run_script
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.utils.spaces.space_utils import unsquash_action
from time_to_score import (
    BUDGET_MULTIPLIER,
    EVALUATIONS_PER_BUDGET,
    ScoreCallback,
    load_zoo_settings,
)

Settings = dict[str, Any]


def create_dqn_config(zoo: Settings, budget: int) -> AlgorithmConfig:
    period = zoo["train_freq"]
    batch_size = zoo["batch_size"]
    updates_per_period = zoo["gradient_steps"] if zoo["gradient_steps"] > 0 else period
    exploration_steps = int(zoo["exploration_fraction"] * BUDGET_MULTIPLIER * budget)
    config = DQNConfig().env_runners(rollout_fragment_length=period)
    config.training(
        lr=zoo["learning_rate"],
        gamma=zoo["gamma"],
        double_q=False,
        dueling=False,
        grad_clip=10,
        epsilon=[[0, 1.0], [exploration_steps, zoo["exploration_final_eps"]]],
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": zoo["buffer_size"]},
        train_batch_size_per_learner=batch_size,
        training_intensity=batch_size * updates_per_period / period,
        num_steps_sampled_before_learning_starts=max(zoo["learning_starts"], batch_size),
        target_network_update_freq=zoo["target_update_interval"],
    )
    return config.rl_module(model_config=create_model_config(zoo["net_arch"], "relu"))


def create_ppo_config(zoo: Settings, budget: int) -> AlgorithmConfig:
    learning_rate = zoo.get("learning_rate", 3e-4)
    clip_range = zoo.get("clip_range", 0.2)
    config = PPOConfig().env_runners(num_envs_per_env_runner=zoo["n_envs"])
    config.training(
        lr=[[0, learning_rate(1)], [budget, 0.0]] if callable(learning_rate) else learning_rate,
        # RLlib cannot anneal the clip range.
        clip_param=clip_range(1) if callable(clip_range) else clip_range,
        gamma=zoo["gamma"],
        lambda_=zoo["gae_lambda"],
        entropy_coeff=zoo["ent_coef"],
        use_kl_loss=False,
        vf_loss_coeff=0.5,
        vf_clip_param=math.inf,
        grad_clip=0.5,
        train_batch_size_per_learner=zoo["n_envs"] * zoo["n_steps"],
        minibatch_size=zoo["batch_size"],
        num_epochs=zoo["n_epochs"],
    )
    return config.rl_module(
        model_config=create_model_config([64, 64], "tanh") | {"vf_share_layers": False}
    )


def create_sac_config(zoo: Settings, budget: int) -> AlgorithmConfig:
    config = SACConfig().training(
        **dict.fromkeys(["actor_lr", "critic_lr", "alpha_lr"], zoo["learning_rate"]),
        replay_buffer_config={"type": "EpisodeReplayBuffer"},
        train_batch_size_per_learner=256,
        training_intensity=256,
        num_steps_sampled_before_learning_starts=256,
    )
    return config.rl_module(model_config=create_model_config([256, 256], "relu"))


def create_model_config(hidden_sizes: list[int], activation: str) -> Settings:
    return {"fcnet_hiddens": hidden_sizes, "fcnet_activation": activation, "head_fcnet_hiddens": []}


CONFIG_FACTORIES = {"dqn": create_dqn_config, "ppo": create_ppo_config, "sac": create_sac_config}


class ModelAdapter:
    """The part of Stable-Baselines3's model interface that `ScoreCallback` uses."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.num_timesteps = 0

    def run_iteration(self) -> None:
        result = self.algorithm.train()
        self.num_timesteps = int(result["env_runners"]["num_env_steps_sampled_lifetime"])

    def predict(self, observations: np.ndarray, deterministic: bool) -> tuple[np.ndarray, None]:
        module = self.algorithm.get_module()
        with torch.no_grad():
            output = module.forward_inference({"obs": torch.from_numpy(observations)})
        if "actions" in output:
            return output["actions"].numpy(), None
        distribution_class = module.get_inference_action_dist_cls()
        distribution = distribution_class.from_logits(output["action_dist_inputs"])
        actions = distribution.to_deterministic().sample().numpy()
        return unsquash_action(actions, module.action_space), None


def measure_time_to_score(
    algorithm: str, env_id: str, target_score: float, seed: int, max_seconds: float
) -> dict[str, Any]:
    torch.set_flush_denormal(True)
    budget, zoo = load_zoo_settings(algorithm, env_id)
    config = CONFIG_FACTORIES[algorithm](zoo, budget)
    # Sampling and learning alternate, so remote runners would add transport and no overlap.
    config.environment(env_id).env_runners(num_env_runners=0).debugging(seed=seed)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=200)
    interval_steps = budget // EVALUATIONS_PER_BUDGET
    callback = ScoreCallback(env_id, target_score, interval_steps, seed, max_seconds)
    ray.init(address="local", include_dashboard=False)
    try:
        model = callback.model = ModelAdapter(config.build_algo())
        while callback.on_step() and model.num_timesteps < BUDGET_MULTIPLIER * budget:
            model.run_iteration()
            callback.on_rollout_start()
        return callback.get_result()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    run_script(measure_time_to_score)
