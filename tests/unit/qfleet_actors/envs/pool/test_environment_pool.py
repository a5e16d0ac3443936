import copy
import json
from contextlib import closing

import numpy as np
import psutil
import pytest

from qfleet import RunError
from qfleet.config.loader import load_config
from qfleet_actors.envs.diagnostics import RandomStepper
from qfleet_actors.envs.pool.environment_pool import EnvironmentPool, create_parallel_envs
from qfleet_actors.envs.recovery import RecoveryPolicy
from tests.support import pool_envs
from tests.support.processes import is_alive, wait_until

ENV_COUNT = 5


def create_envs(env, worker_count, causes=None, kwargs=None, **options):
    overrides = {"env.id": env, "env.kwargs": kwargs or {}, "actors.workers": worker_count}
    config = load_config("apex", overrides | {"actors.timeout": 1})
    policy = RecoveryPolicy(report_failure=([] if causes is None else causes).append)
    return closing(create_parallel_envs(config, config.env, ENV_COUNT, 0, policy, **options))


def record_steps(stepper, step_count):
    steps = []
    for _ in range(step_count):
        result = stepper.step()
        done_indices = (result.terminated | result.truncated).nonzero()[0]
        infos = [stepper.envs.get_numeric_info(index) for index in done_indices]
        steps.append(copy.deepcopy((vars(result), infos)))
    return steps


@pytest.mark.parametrize(
    ("env", "worker_counts", "kwargs", "generators"),
    [
        (pool_envs.MixedEnv, [2, 5], {"raises": True}, []),
        (pool_envs.GlobalDrawEnv, [3], {}, ["random", "numpy"]),
        (pool_envs.create_same_step_env, [1], {}, []),
    ],
    ids=["exceptions", "global generators", "same-step vector"],
)
def test_pool_with_any_worker_count_gives_the_steps_of_one_process(
    env, worker_counts, kwargs, generators
):
    results = []
    for worker_count in [0, *worker_counts]:
        causes = []
        with create_envs(env, worker_count, causes, kwargs, private_generators=generators) as envs:
            assert isinstance(envs, EnvironmentPool) == bool(worker_count)
            results.append((record_steps(RandomStepper(envs, 7), 40), len(causes), envs.spec))
    assert bool(results[0][1]) == bool(kwargs)
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])


def test_state_of_one_worker_count_restores_on_another():
    options = {"is_restorable": True, "private_generators": ["random", "numpy"]}
    with create_envs(pool_envs.GlobalDrawEnv, 2, **options) as envs:
        stepper = RandomStepper(envs, 7)
        record_steps(stepper, 20)
        state = json.dumps(envs.get_state())
        actions = stepper.sample_actions()
        expected = copy.deepcopy(vars(envs.step(actions)))
    for worker_count in (0, 3):
        with create_envs(pool_envs.GlobalDrawEnv, worker_count, **options) as envs:
            envs.reset(99)
            assert envs.restore_state(json.loads(state))
            np.testing.assert_equal(vars(envs.step(actions)), expected)


@pytest.mark.parametrize(
    ("failure_mode", "message"),
    [("exit", "exit status 3"), ("kill", "died (Killed)"), ("hang", "no response in 1 seconds")],
)
def test_failure_of_one_worker_costs_only_its_environments(failure_mode, message):
    causes = []
    with create_envs(pool_envs.ProcessProbeEnv, 2, causes, {"failure_mode": failure_mode}) as envs:
        before = envs.reset(0)[0].copy()
        processes = [psutil.Process(int(pid)) for pid in before[:, 1:3].ravel()]
        result = envs.step(np.int64([0, 1, 0, 0, 0]))
        assert result.failed.tolist() == [True, True, False, False, False]
        assert result.reward.tolist() == [0, 0, 1, 1, 1]
        after = envs.step(np.zeros(ENV_COUNT, np.int64)).leaves[0].copy()
        assert after[:, 0].tolist() == [1, 1, 2, 2, 2]
        assert (after[:, 1] == before[:, 1]).tolist() == [False, False, True, True, True]
        assert not after[:, 3].any()  # No worker has imported torch or Ray.
        wait_until(lambda: not any(map(is_alive, processes[:4])), 5)
        assert all(map(is_alive, processes[4:]))
    wait_until(lambda: not any(map(is_alive, processes)), 5)
    (cause,) = causes
    assert message in cause


def test_pool_with_inactive_environments_does_not_step_them():
    with create_envs(pool_envs.ProcessProbeEnv, 2, kwargs={"failure_mode": "exit"}) as envs:
        envs.reset(0)
        envs.active_indices = {3}
        result = envs.step(np.zeros(ENV_COUNT, np.int64))
        assert result.leaves[0][:, 0].tolist() == result.reward.tolist() == [0, 0, 0, 1, 0]


def test_pool_whose_constructor_fails_raises_its_traceback_and_leaves_no_process():
    children = set(psutil.Process().children())
    with pytest.raises(RunError, match=r"(?s)actors\.workers=0.*unexpected keyword argument"):
        create_envs(pool_envs.MixedEnv, 2, kwargs={"size": 1})
    assert set(psutil.Process().children()) <= children
