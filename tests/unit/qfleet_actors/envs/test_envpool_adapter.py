from contextlib import closing

import numpy as np
import pytest

from qfleet_actors.envs.batching import create_batched_env
from qfleet_core.settings import EnvSettings
from tests.support.components import create_plan


def create_envpool(num_envs):
    import envpool

    return envpool.make_gymnasium("Pendulum-v1", num_envs=num_envs)


@pytest.mark.parametrize("env", ["envpool:Pendulum-v1", create_envpool])
def test_envpool_environment_follows_the_seed_of_reset(env):
    observations = []
    for seed in (1, 1, 50):
        with closing(create_batched_env(EnvSettings(id=env), 3, thread_count=2)) as envs:
            observations.append(envs.reset(seed)[0])
    assert observations[0].shape == (3, 3)
    np.testing.assert_array_equal(observations[0], observations[1])
    assert (observations[0] != observations[2]).all()


def test_envpool_id_takes_workers_as_threads_and_a_time_limit():
    plan = create_plan("envpool:Pendulum-v1", "ppo", actors__workers=2, env__max_episode_steps=2)
    assert (plan.worker_process_count, plan.config.actors.workers, plan.seed_fault) == (0, 2, None)
    with closing(create_batched_env(plan.config.env, 1)) as envs:
        envs.reset(0)
        assert [envs.step(np.float32([[0]])).truncated[0] for _ in range(3)] == [False, True, False]
