import numpy as np
import pytest

from tests.support.components import collect_first_sample, create_plan
from tests.support.updaters import SMALL_REPLAY_SETTINGS, run_learner

GRID_SETTINGS = {
    "env": "MinAtar/Breakout-v1",
    "learner__mixed_precision": False,
    "algorithm__lr": 1e-4,
}
COMPRESSED_FRAME_SETTINGS = {
    **GRID_SETTINGS,
    **SMALL_REPLAY_SETTINGS,
    "env": "tests.support.envs:create_noise_env",
    "env__stack": 2,
}


@pytest.mark.needs("g++")
@pytest.mark.parametrize(
    "settings", [{}, {"preset": "ppo"}, GRID_SETTINGS, COMPRESSED_FRAME_SETTINGS], ids=str
)
def test_scheduled_executor_after_compiling_matches_the_uncompiled_step(settings):
    settings = settings | {"network__hidden": [8], "network__activation": "tanh"}
    plan = create_plan(learner__compile_after=None, **settings)
    sample = collect_first_sample(plan)
    uncompiled, expected_priorities = run_learner(plan, sample)
    compiled, priorities = run_learner(create_plan(learner__compile_after=2, **settings), sample)
    assert compiled.executor.is_compiled
    expected_weights = uncompiled.get_weights().values
    np.testing.assert_allclose(compiled.get_weights().values, expected_weights, atol=2e-4)
    np.testing.assert_allclose(priorities, expected_priorities, atol=1e-3)
