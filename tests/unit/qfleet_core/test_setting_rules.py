from dataclasses import replace
from typing import Annotated

import numpy as np
import pytest

from qfleet.config.loader import load_config
from qfleet_core.algorithm_settings import A2CSettings, QSettings
from qfleet_core.algorithms.a2c import A2C
from qfleet_core.algorithms.q_learning import Q_LEARNING
from qfleet_core.errors import UsageError
from qfleet_core.setting_rules import Mutability, Requires, requires_value
from qfleet_core.settings import Positive
from tests.support.components import collect_first_sample, create_plan
from tests.support.runs import convert_to_dotted_keys
from tests.support.updaters import run_learner


def get_single_env_reason(config):
    return "there is only one environment" if config.actors.envs == 1 else None


class RuleSettings(QSettings):
    soft: Annotated[bool, Mutability.FIXED] = False
    temperature: Annotated[Positive, requires_value("algorithm.soft", True), Mutability.LIVE] = 1
    diversity: Annotated[Positive, Requires(get_single_env_reason)] = 1


class ClipSettings(A2CSettings):
    """Has fields with the names of PPO's. These values would change any PPO update."""

    clip: float = -0.5
    epochs: int = 3
    batch_size: int = 7


class RolloutSettings(QSettings):
    rollout: int = 5


RULE_ALGORITHM = replace(Q_LEARNING, settings=RuleSettings)
CLIP_ALGORITHM = replace(A2C, settings=ClipSettings)
A2C_ALGORITHM = replace(A2C, settings=A2CSettings)
ROLLOUT_ALGORITHM = replace(Q_LEARNING, settings=RolloutSettings)
Q_ALGORITHM = replace(Q_LEARNING, settings=QSettings)


def create_config(preset="apex", **settings):
    return load_config(preset, {"env.id": "CartPole-v1"} | convert_to_dotted_keys(settings))


def create_custom_config(**settings):
    return create_config(algorithm__name=f"{__name__}:RULE_ALGORITHM", **settings)


@pytest.mark.parametrize(
    ("settings", "key", "expected"),
    [
        ({}, "steps", None),
        ({}, "algorithm.tau", "algorithm.target is periodic"),
        ({"algorithm__target": "polyak"}, "algorithm.tau", None),
        ({"replay__prioritized": False}, "replay.alpha", "replay.prioritized is false"),
        ({"preset": "rainbow"}, "exploration.base", None),
        ({"preset": "noisy-dqn"}, "exploration.base", "exploration.kind is noisy"),
        ({"preset": "ppo"}, "replay.alpha", "ppo uses no replay"),
        ({"preset": "ppo"}, "actors.segment", "ppo derives it from algorithm.rollout"),
        ({"preset": "a3c"}, "actors.segment", None),
        ({"preset": "q-table"}, "network.hidden", "q-table has a table, not a network"),
    ],
)
def test_get_unused_reason_for_built_in_setting_names_the_condition(settings, key, expected):
    assert create_config(**settings).get_unused_reason(key) == expected


@pytest.mark.parametrize(
    ("preset", "key", "expected"),
    [
        ("apex", "seed", Mutability.FIXED),
        ("apex", "env.stack", Mutability.FIXED),
        ("apex", "network.hidden", Mutability.FIXED),
        ("apex", "algorithm.atoms", Mutability.FIXED),
        ("apex", "actors.count", Mutability.LIVE),
        ("apex", "replay.ratio", Mutability.LIVE),
        ("apex", "algorithm.lr", Mutability.LIVE),
        ("apex", "steps", Mutability.ON_RESUME),
        ("apex", "algorithm.double", Mutability.ON_RESUME),
        ("q-table", "algorithm.lr", Mutability.LIVE),
        # These determine the size of the weights.
        ("q-table", "algorithm.double", Mutability.FIXED),
        ("q-sampling", "algorithm.samples", Mutability.FIXED),
        ("q-sampling", "algorithm.rounds", Mutability.FIXED),
        ("q-ascent", "algorithm.starts", Mutability.FIXED),
    ],
)
def test_get_mutability_for_built_in_setting_follows_its_field_or_section(preset, key, expected):
    assert create_config(preset).get_mutability(key) is expected


def test_get_mutability_for_custom_settings_reads_own_and_inherited_fields():
    config = create_custom_config()
    assert config.get_mutability("algorithm.soft") is Mutability.FIXED
    assert config.get_mutability("algorithm.temperature") is Mutability.LIVE
    assert config.get_mutability("algorithm.diversity") is Mutability.ON_RESUME
    assert config.get_mutability("algorithm.gamma") is Mutability.FIXED


def test_requires_value_on_custom_settings_rejects_a_value_that_would_be_ignored():
    config = create_custom_config(algorithm__soft=True, algorithm__temperature=2)
    assert config.algorithm.temperature == 2
    message = "algorithm.temperature would be ignored, because algorithm.soft is false"
    with pytest.raises(UsageError, match=message):
        create_custom_config(algorithm__temperature=2)


def test_requires_on_custom_settings_can_read_another_section():
    assert create_custom_config(algorithm__diversity=2).algorithm.diversity == 2
    message = "algorithm.diversity would be ignored, because there is only one environment"
    with pytest.raises(UsageError, match=message):
        create_custom_config(algorithm__diversity=2, actors__envs=1)


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [("CLIP_ALGORITHM", "A2C_ALGORITHM"), ("ROLLOUT_ALGORITHM", "Q_ALGORITHM")],
)
def test_custom_field_named_like_a_ppo_setting_changes_neither_plan_nor_update(
    name, reference_name
):
    def train_on_first_sample(algorithm_name):
        plan = create_plan(algorithm__name=f"{__name__}:{algorithm_name}", learner__device="cpu")
        learner, _ = run_learner(plan, collect_first_sample(plan))
        return plan, learner.get_weights()

    plan, weights = train_on_first_sample(name)
    expected_plan, expected_weights = train_on_first_sample(reference_name)
    assert plan.segment_length == expected_plan.segment_length
    assert plan.is_elastic == expected_plan.is_elastic
    assert weights.version == expected_weights.version > 0
    np.testing.assert_array_equal(weights.values, expected_weights.values)
