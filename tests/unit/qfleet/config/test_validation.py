import pytest

from qfleet import UsageError
from qfleet.config.loader import load_config
from qfleet.config.validation import validate_config
from tests.support.components import create_plan


@pytest.mark.parametrize(
    ("preset", "env", "message"),
    [
        (
            "apex",
            "Pendulum-v1",
            "needs discrete actions.* Presets that fit: q-sampling, .*naf.*ppo",
        ),
        ("q-table", "CartPole-v1", "needs Discrete or MultiDiscrete observations"),
    ],
)
def test_validate_config_with_incompatible_spaces_gives_reason(preset, env, message):
    spec = create_plan(env, "ppo").spec
    with pytest.raises(UsageError, match=message):
        validate_config(load_config(preset, {"env.id": env}), spec)
