import pytest

from qfleet.config.flattening import flatten_config
from qfleet.config.loader import load_config
from qfleet.config.presets import list_presets
from tests.support.custom_algorithm import CUSTOM_ALGORITHM_NAME


@pytest.mark.parametrize("name", [name for name in list_presets() if "/" not in name])
def test_flatten_config_result_used_as_overrides_loads_as_itself(name):
    flat = flatten_config(load_config(name, {"env.id": "CartPole-v1"}))
    assert flatten_config(load_config(name, flat)) == flat


@pytest.mark.parametrize(("bonus", "is_included"), [("count", True), ("none", False)])
def test_flatten_config_includes_custom_setting_only_if_its_requirement_holds(bonus, is_included):
    overrides = {"algorithm.name": CUSTOM_ALGORITHM_NAME, "algorithm.bonus": bonus}
    flat = flatten_config(load_config("cartpole/apex", overrides))
    assert ("algorithm.bonus_scale" in flat) == is_included
