import pytest

from qfleet import UsageError
from qfleet.config.flattening import flatten_config
from qfleet.config.loader import load_config
from qfleet.control.commands import validate_changes
from tests.support.custom_algorithm import CUSTOM_ALGORITHM_NAME, REDECLARING_ALGORITHM_NAME


def load_flat_config(algorithm_name, overrides=None):
    settings = {"algorithm.name": algorithm_name} | (overrides or {})
    return flatten_config(load_config("cartpole/apex", settings))


def test_validate_changes_with_live_settings_converts_values():
    changes = {"actors.count": 3.0, "algorithm.lr": "5e-4", "replay.ratio": None}
    converted = validate_changes(load_flat_config("apex"), changes)
    assert converted == {"actors.count": 3, "algorithm.lr": 0.0005, "replay.ratio": None}
    assert type(converted["actors.count"]) is int


@pytest.mark.parametrize(
    ("algorithm_name", "changes", "message"),
    [
        ("apex", {"algorithm.gamma": 0.5}, "only actors.count, algorithm.lr, replay.ratio can be"),
        ("apex", {}, "only actors.count"),
        ("apex", {"algorithm.lr": -1}, "algorithm.lr is -1: it should be greater than 0"),
        ("apex", {"actors.count": None}, "actors.count needs a number"),
        ("ppo", {"replay.ratio": 2}, "replay.ratio would be ignored, because ppo uses no replay"),
    ],
)
def test_validate_changes_with_invalid_change_names_cause(algorithm_name, changes, message):
    with pytest.raises(UsageError, match=message):
        validate_changes(load_flat_config(algorithm_name), changes)


def test_validate_changes_with_custom_live_setting_accepts_it():
    flat_config = load_flat_config(CUSTOM_ALGORITHM_NAME)
    converted = validate_changes(flat_config, {"algorithm.bonus_scale": "0.5"})
    assert converted == {"algorithm.bonus_scale": 0.5}


@pytest.mark.parametrize("key", ["algorithm.head_count", "algorithm.seed_offset"])
def test_validate_changes_with_custom_setting_that_is_not_live_lists_live_ones(key):
    live_keys = "actors.count, algorithm.bonus_scale, algorithm.lr, replay.ratio"
    with pytest.raises(UsageError, match=f"only {live_keys} can be set"):
        validate_changes(load_flat_config(CUSTOM_ALGORITHM_NAME), {key: 3})


def test_validate_changes_with_custom_live_setting_whose_requirement_fails_refuses_it():
    flat_config = load_flat_config(CUSTOM_ALGORITHM_NAME, {"algorithm.bonus": "none"})
    with pytest.raises(UsageError, match=r"would be ignored, because algorithm\.bonus is none"):
        validate_changes(flat_config, {"algorithm.bonus_scale": 0.5})


def test_validate_changes_with_redeclared_live_setting_accepts_it():
    flat_config = load_flat_config(REDECLARING_ALGORITHM_NAME)
    assert validate_changes(flat_config, {"algorithm.lr": 0.1}) == {"algorithm.lr": 0.1}
