"""Custom algorithms whose settings declare or inherit each kind of rule."""

from typing import Annotated, Literal

from qfleet_core.algorithm_settings import QSettings
from qfleet_core.algorithms.base import Algorithm
from qfleet_core.algorithms.q_learning import QPolicy, QUpdater
from qfleet_core.networks.q_network import QNetwork
from qfleet_core.setting_rules import Mutability, Requires, requires_value
from qfleet_core.settings import Positive, PositiveInt

CUSTOM_ALGORITHM_NAME = "tests.support.custom_algorithm:CUSTOM_ALGORITHM"
REDECLARING_ALGORITHM_NAME = "tests.support.custom_algorithm:REDECLARING_ALGORITHM"


def get_seed_offset_unused_reason(config):
    return "the local runner has one process" if config.runner == "local" else None


class CustomSettings(QSettings):
    head_count: Annotated[PositiveInt, Mutability.FIXED] = 2
    bonus: Literal["none", "count"] = "count"
    bonus_scale: Annotated[
        Positive, Mutability.LIVE, requires_value("algorithm.bonus", "count")
    ] = 0.1
    seed_offset: Annotated[PositiveInt, Requires(get_seed_offset_unused_reason)] = 1


class RedeclaredSettings(QSettings):
    """Gives inherited settings new defaults, without repeating their rules."""

    dueling: bool = False
    lr: Positive = 3e-4
    tau: Positive = 0.01


CUSTOM_ALGORITHM = Algorithm(QNetwork, QPolicy, QUpdater, CustomSettings)
REDECLARING_ALGORITHM = Algorithm(QNetwork, QPolicy, QUpdater, RedeclaredSettings)
