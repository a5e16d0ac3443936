"""Annotations with which a setting declares when it applies and when it may change.

Put them in the outermost `Annotated` of a field, or of a whole section:

    tau: Annotated[Positive, requires_value("algorithm.target", "polyak")] = 0.03
    atoms: Annotated[PositiveInt, Mutability.FIXED] = 51
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Mutability(Enum):
    """When a setting may change. A field's annotation overrides that of its section.

    Attributes:
        FIXED: Never, because stored weights or scores would mean something else.
        ON_RESUME: When a run resumes. This is the default.
        LIVE: Also while the run is training, with `qfleet set`.
    """

    FIXED = auto()
    ON_RESUME = auto()
    LIVE = auto()


@dataclass(frozen=True)
class Requires:
    """Declares that a setting has an effect only under a condition.

    Setting it otherwise is an error, and `config.yaml` leaves it out.

    Attributes:
        get_unused_reason: Takes the `Config`. Returns None if the setting applies, or else a
            clause that completes "... would be ignored, because".
    """

    get_unused_reason: Callable[[Any], str | None]


def requires_value(key: str, *allowed_values: object) -> Requires:
    """Return the rule that a setting applies only if `key` has one of `allowed_values`."""

    def get_unused_reason(config: Any) -> str | None:
        value = config.get_value(key)
        return None if value in allowed_values else f"{key} is {str(value).lower()}"

    return Requires(get_unused_reason)


def _requires_algorithm(condition: Callable[[Any], bool], reason: str) -> Requires:
    """Return the rule that `condition(config.algorithm)` holds. `reason` follows its name."""
    return Requires(
        lambda config: None if condition(config.algorithm) else f"{config.algorithm.name} {reason}"
    )


def _get_per_actor_unused_reason(config: Any) -> str | None:
    exploration = config.exploration
    return None if exploration.uses_per_actor_levels else f"exploration.kind is {exploration.kind}"


REQUIRES_REPLAY = _requires_algorithm(
    lambda algorithm: algorithm.buffer_type.is_replay, "uses no replay"
)
REQUIRES_EXPLORATION = _requires_algorithm(
    lambda algorithm: algorithm.buffer_type.is_replay and not algorithm.has_stochastic_policy,
    "explores by sampling its policy",
)
REQUIRES_NO_REPLAY = _requires_algorithm(
    lambda algorithm: not algorithm.buffer_type.is_replay, "mixes demonstrations into its batches"
)
REQUIRES_NETWORK = _requires_algorithm(
    lambda algorithm: algorithm.uses_network, "has a table, not a network"
)
REQUIRES_NO_ROLLOUT = _requires_algorithm(
    lambda algorithm: not algorithm.get_rollout_steps(), "derives it from algorithm.rollout"
)
REQUIRES_NO_SEQUENCES = Requires(
    lambda config: "algorithm.sequence_length sets it" if config.replay_sequence_length else None
)
REQUIRES_RECURRENCE_SUPPORT = _requires_algorithm(
    lambda algorithm: algorithm.supports_recurrence, "has no recurrent form"
)
REQUIRES_RECURRENT_NETWORK = requires_value("network.recurrent", "gru", "lstm")
REQUIRES_ENCODER = Requires(
    lambda config: None if config.network.encoder else "network.encoder is not set"
)
REQUIRES_STOCHASTIC_POLICY = _requires_algorithm(
    lambda algorithm: algorithm.has_stochastic_policy, "has only a greedy policy"
)
REQUIRES_PER_ACTOR_LEVELS = Requires(_get_per_actor_unused_reason)
REQUIRES_SCHEDULE = requires_value("exploration.kind", "epsilon", "boltzmann")
REQUIRES_NOISY = requires_value("exploration.kind", "noisy")
REQUIRES_PRIORITIZED = requires_value("replay.prioritized", True)
