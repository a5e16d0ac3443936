import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from qfleet_actors.envs.batching import create_batched_env
from qfleet_actors.envs.vector_adapter import VectorEnvAdapter
from qfleet_core.errors import UsageError
from qfleet_core.settings import EnvSettings
from tests.support.components import create_plan
from tests.support.envs import ConstantEnv, ScriptedEnv


def test_create_batched_env_for_cartpole_uses_its_vector_implementation():
    assert isinstance(create_batched_env(EnvSettings(id="CartPole-v1"), 4), VectorEnvAdapter)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (lambda: 7, {}, "must return a gymnasium.Env or a VectorEnv, not 7"),
        (ConstantEnv, {"env__wrappers": ["nowhere:Wrapper"]}, "cannot import nowhere:Wrapper"),
        (
            lambda: SyncVectorEnv([ScriptedEnv], autoreset_mode=AutoresetMode.DISABLED),
            {},
            "DISABLED, and qfleet needs NEXT_STEP or SAME_STEP",
        ),
    ],
)
def test_environment_that_cannot_be_created_raises_with_the_cause(env, settings, message):
    with pytest.raises(UsageError, match=message):
        create_plan(env, **settings)
