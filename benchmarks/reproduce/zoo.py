"""RL Baselines3 Zoo's DQN and PPO, with its settings and budgets."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from matplotlib.figure import Figure

from benchmarks.groups import format_group_name
from benchmarks.reproduce.jobs import Job, train_or_resume
from benchmarks.reproduce.presentation import format_mean_and_range, format_signed
from benchmarks.tables import print_header, print_row
from qfleet.inference.model import PolicySnapshot
from qfleet.storage.run_directory import open_run_directory
from qfleet_actors.evaluator import MAX_EVALUATION_ENVS, Evaluator, run_to_completion
from qfleet_core.data.evaluation import Evaluation

ZOO_SETTINGS_PATH = Path(__file__).parents[1] / "baselines/zoo.yaml"
SEEDS = range(1, 4)
EPISODE_COUNT = 200
SECONDS_PER_JOB = 300
# From the Zoo's benchmark.md. Each is one run, and its LunarLander is v2.
PUBLISHED_RETURNS = {
    "CartPole-v1": {"dqn": 500, "ppo": 500},
    "Acrobot-v1": {"dqn": -76.6, "ppo": -73.5},
    "MountainCar-v0": {"dqn": -100.8, "ppo": -110.4},
    "LunarLander-v3": {"dqn": 154, "ppo": 242},
}
SB3_PPO_DEFAULTS = {"learning_rate": 3e-4, "batch_size": 64}


def translate_zoo_settings(algorithm: str, env_id: str) -> dict[str, Any]:
    """Return the Zoo's settings for `dqn` or `ppo` as qfleet's overrides."""
    zoo = SB3_PPO_DEFAULTS | yaml.safe_load(ZOO_SETTINGS_PATH.read_text())[algorithm][env_id]
    translate = _translate_dqn_settings if algorithm == "dqn" else _translate_ppo_settings
    return translate(zoo) | {
        "env.id": env_id,
        "steps": zoo["budget"],
        "eval.every": zoo["budget"] // 10,
        "algorithm.gamma": zoo["gamma"],
        "algorithm.lr": zoo["learning_rate"],
        "algorithm.lr_decay": "anneal" in zoo,
        "algorithm.batch_size": zoo["batch_size"],
        "network.layer_norm": False,
        "network.normalize": zoo.get("normalize", False),
    }


def _translate_dqn_settings(zoo: dict[str, Any]) -> dict[str, Any]:
    updates_per_step = zoo["gradient_steps"] / zoo["train_freq"] if zoo["gradient_steps"] > 0 else 1
    # SB3 counts the target period in steps, and copies only between its calls of `train`.
    target_period = max(zoo["target_update_interval"], zoo["train_freq"]) * updates_per_step
    return {
        "actors.envs": 1,
        "actors.segment": max(zoo["train_freq"], 16),
        "algorithm.loss": "huber",
        "algorithm.target_period": int(target_period),
        "exploration.fraction": zoo["exploration_fraction"],
        "exploration.end": zoo["exploration_final_eps"],
        "network.hidden": zoo["net_arch"],
        "replay.capacity": zoo["buffer_size"],
        "replay.ratio": zoo["batch_size"] * updates_per_step,
        "replay.warmup": max(zoo["learning_starts"], 1),
    }


def _translate_ppo_settings(zoo: dict[str, Any]) -> dict[str, Any]:
    return {
        "actors.envs": zoo["n_envs"],
        "algorithm.rollout": zoo["n_envs"] * zoo["n_steps"],
        "algorithm.epochs": zoo["n_epochs"],
        "algorithm.gae_lambda": zoo["gae_lambda"],
        "algorithm.entropy": zoo["ent_coef"],
        "algorithm.adam_eps": 1e-5,
        "algorithm.kl_stop": None,
        "algorithm.max_grad_norm": 0.5,
        "network.activation": "tanh",
    }


def train_zoo_policy(preset: str, env_id: str, seed: int) -> PolicySnapshot:
    """Train with the Zoo's settings. Return the final weights, which may not be the best."""
    overrides = translate_zoo_settings("ppo" if preset == "ppo" else "dqn", env_id)
    run = train_or_resume(f"zoo {env_id} {preset}", preset, overrides, seed)
    directory = open_run_directory(run)
    weights = directory.checkpoints.load_latest_checkpoint().state.learner.weights
    return PolicySnapshot(directory.read_config(), directory.read_spec(), weights)


def measure_zoo_return(preset: str, env_id: str, seed: int) -> float:
    policy = train_zoo_policy(preset, env_id, seed)
    policy.config.eval.episodes = EPISODE_COUNT
    policy.config.actors.envs = MAX_EVALUATION_ENVS
    with closing(Evaluator(policy.config, policy.spec, np.random.default_rng(0))) as evaluator:
        task = evaluator.run_evaluation(Evaluation(policy.weights, EPISODE_COUNT))
        return run_to_completion(task).mean_return


def list_jobs(preset: str, env_id: str) -> list[Job]:
    return [Job(measure_zoo_return, preset, env_id, seed) for seed in SEEDS]


JOBS_BY_GROUP = {
    format_group_name("zoo", env_id.partition("-")[0]): [
        job for preset in presets for job in list_jobs(preset, env_id)
    ]
    for env_id, presets in PUBLISHED_RETURNS.items()
}


def report_results(figure: Figure) -> None:
    figure.set_figheight(2.2)
    print_header("Task", "DQN", "The Zoo's", "PPO", "The Zoo's")
    for axes, env_id in zip(figure.subplots(1, 4), PUBLISHED_RETURNS, strict=True):
        cells = []
        for preset, published in PUBLISHED_RETURNS[env_id].items():
            returns = [job.read_result() for job in list_jobs(preset, env_id)]
            x = [preset.upper()] * len(returns)
            axes.plot(x, returns, "C0o", alpha=0.6, label="qfleet's seeds")
            axes.plot(x[:1], [published], "k_", markersize=22, label="the Zoo")
            cells += [format_mean_and_range(returns), format_signed(published, "g")]
        axes.set(title=env_id, xmargin=0.5)
        print_row(env_id, *cells)
    figure.legend(handles=axes.lines[:2], loc="outside lower center", ncols=2)
