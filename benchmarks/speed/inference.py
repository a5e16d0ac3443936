"""An actor against its bare environment and network, and a loaded policy against SB3's."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv

import qfleet
from benchmarks.components import prepare_plan
from benchmarks.groups import Group
from benchmarks.speed.baseline_processes import start_baselines
from benchmarks.speed.interleaving import LocalWorkload, compare_rates
from benchmarks.speed.results import Row
from qfleet_actors.envs.factory import create_env
from tests.support.components import create_actor

ACTOR_PRESETS = ["cartpole/apex", "lunarlander/ppo", "pendulum/naf", "minatar/apex", "atari/apex"]
BARE_STEPS_PER_CALL = 97
# An Atari call takes up to 2 seconds, on each side of each round.
SECONDS_PER_ROW = 90


def measure_actor_row(preset: str) -> Row:
    plan = prepare_plan(preset, {"runner": "ray", "actors.count": 1, "learner.threads": 1})
    actor = create_actor(plan)
    env_count = plan.config.actors.envs
    envs = create_env(plan.config.env, env_count, 0)
    if not isinstance(envs, VectorEnv):
        envs = SyncVectorEnv([lambda: create_env(plan.config.env, 1, 0)] * env_count)
    envs.reset(seed=0)
    observation = actor.collector.get_observation()
    actions = [envs.action_space.sample() for _ in range(BARE_STEPS_PER_CALL)]

    @torch.inference_mode()
    def step_bare_envs() -> None:
        for action in actions:
            actor.network.select_greedy_action(observation)
            envs.step(action)

    row = compare_rates(
        f"An actor's steps/s, `{preset}`",
        LocalWorkload(lambda: actor.collect_segment(0), env_count * plan.segment_length),
        {"bare": LocalWorkload(step_bare_envs, env_count * BARE_STEPS_PER_CALL)},
    )
    return replace(row, target_speedup=None)


def measure_policy_row(preset: str, algorithm: str, hidden_sizes: list[int]) -> Row:
    """Compare the preset's policy with SB3's `algorithm`, whose network has `hidden_sizes` too."""
    overrides = {"env.id": "CartPole-v1", "runner": "local", "steps": 3000}
    with tempfile.TemporaryDirectory() as output_directory:
        policy = qfleet.load_policy(qfleet.train(preset, overrides, output_directory, quiet=True))
    observation = np.zeros(4, np.float32)
    with start_baselines(
        "predict_rate", ["sb3"], algorithm=algorithm, hidden_sizes=hidden_sizes
    ) as baselines:
        workload = LocalWorkload(lambda: policy.act(observation))
        return compare_rates(f"Actions/s from a loaded `{preset}` policy", workload, baselines)


def measure_rows() -> Iterator[Row]:
    yield from map(measure_actor_row, ACTOR_PRESETS)
    yield measure_policy_row("apex", "dqn", [128, 128])
    yield measure_policy_row("ppo", "ppo", [64, 64])


GROUPS = [Group("acting", (len(ACTOR_PRESETS) + 2) * SECONDS_PER_ROW, measure_rows)]
