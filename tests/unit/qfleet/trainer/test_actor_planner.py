"""The defaults for given step times and hardware. Nothing here is measured."""

from dataclasses import replace
from functools import cache

import pytest

from qfleet import UsageError
from qfleet.config.loader import load_config
from qfleet.system.resources import Resources
from qfleet.trainer.planner import create_plan
from qfleet_actors.envs.profiler import profile_environment
from qfleet_core.run_plan import StepTime
from qfleet_core.settings import EnvSettings
from tests.support.runs import convert_to_dotted_keys

FAST = StepTime(0.00001, 0.00001)
COMPUTING = StepTime(0.001, 0.001)
WAITING = StepTime(0.03, 0.0001)


@cache
def get_profile(env_id):
    return profile_environment(EnvSettings(id=env_id))


def plan_run(preset, step_time, cores, gpu_count=0, node_cores=0, env="Acrobot-v1", **settings):
    config = load_config(preset, {"env.id": env} | convert_to_dotted_keys(settings))
    profile = replace(get_profile(env), step_time=step_time, process_bytes=0)
    return create_plan(config, profile, Resources(cores, 10**11, gpu_count, node_cores))


@pytest.mark.parametrize(
    ("preset", "step_time", "cores", "settings", "expected"),
    [
        ("ppo", FAST, 2, {}, (1, 16, 0)),
        ("ppo", COMPUTING, 2, {}, (2, 16, 0)),  # The learner lends its core.
        ("ppo", COMPUTING, 32, {}, (4, 16, 8)),
        ("ppo", COMPUTING, 48, {"node_cores": 16}, (4, 16, 8)),  # Two actors fit on each node.
        ("apex", COMPUTING, 8, {}, (7, 16, 0)),
        ("apex", COMPUTING, 8, {"runner": "local"}, (1, 16, 8)),
        ("apex", COMPUTING, 8, {"runner": "local", "steps": 5000}, (1, 16, 0)),
        ("apex", WAITING, 2, {}, (1, 32, 32)),
        ("apex", WAITING, 2, {"actors__envs": 3}, (1, 3, 3)),
        ("apex", WAITING, 2, {"actors__workers": 0}, (1, 16, 0)),
        ("apex", WAITING, 2, {"env": "CartPole-v1"}, (1, 16, 0)),  # A VectorEnv is not split.
    ],
)
def test_planner_by_step_time_chooses_actors_environments_and_workers(
    preset, step_time, cores, settings, expected
):
    actors = plan_run(preset, step_time, cores, **settings).config.actors
    assert (actors.count, actors.envs, actors.workers) == expected
    assert actors.cpus == (1 if step_time is WAITING else max(actors.workers, 1))


@pytest.mark.parametrize(("env_count", "expected"), [(64, 64), (128, 64), (210, 53)])
def test_planner_with_waiting_steps_has_enough_workers_to_fill_the_core(env_count, expected):
    step_time = StepTime(0.03, 0.0005)  # 50 workers fill one core.
    assert plan_run("apex", step_time, 2, actors__envs=env_count).config.actors.workers == expected


def test_planner_with_slow_steps_on_ray_learns_earlier_and_more():
    config = plan_run("apex", WAITING, 2).config
    # 32 instances make 1,066 steps a second, and 16 steps each take half a second.
    assert (config.actors.segment, config.replay.warmup, config.replay.ratio) == (16, 1066, 32)
    assert plan_run("apex", WAITING, 2, replay__ratio=4).config.replay.ratio == 4


def test_planner_on_local_runner_lets_step_time_choose_only_workers():
    fast, slow = (plan_run("apex", time, 2, runner="local").config for time in (FAST, WAITING))
    assert (fast.actors.workers, slow.actors.workers) == (0, 16)
    slow.actors.workers = 0
    assert slow.model_dump() == fast.model_dump()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "cpu"),
        ({"network__hidden": [512, 512]}, "cuda"),
        ({"learner__count": 2}, "cuda"),
    ],
)
def test_planner_with_gpus_uses_one_unless_the_network_is_small(settings, expected):
    plan = plan_run("apex", FAST, 16, gpu_count=2, **settings)
    assert (plan.learner_device, plan.actor_device) == (expected, "cpu")


@pytest.mark.parametrize(
    ("gpu_count", "node_cores", "expected"),
    [
        (0, 0, (15, 16, "cpu", 1, 128)),
        (1, 0, (2, 64, "cuda", 1, 512)),
        (8, 0, (6, 21, "cuda", 2, 512)),
        (1, 8, (15, 16, "cpu", 1, 512)),
    ],
)
def test_planner_sizes_atari_by_the_hardware(gpu_count, node_cores, expected):
    plan = plan_run("atari/apex", COMPUTING, 16, gpu_count, node_cores, env="ALE/Pong-v5")
    config = plan.config
    sizes = (plan.actor_count, config.actors.envs, plan.actor_device, config.learner.count)
    assert (*sizes, config.algorithm.batch_size) == expected
    assert plan.may_cache_frames == bool(gpu_count)
    shards = [plan.get_shard_indices(index) for index in range(config.learner.count)]
    assert sorted(index for indices in shards for index in indices) == [*range(plan.buffer_count)]


def test_planner_with_gpu_actors_for_a3c_raises():
    with pytest.raises(UsageError, match=r"a3c need actors\.device=cpu"):
        plan_run("a3c", FAST, 2, gpu_count=1, actors__device="cuda")
