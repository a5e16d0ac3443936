"""Checks that a config's algorithm fits its environment and its other settings."""

from qfleet_core.algorithm_settings import ALGORITHMS
from qfleet_core.errors import UsageError
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec


def validate_config(config: Config, spec: EnvironmentSpec) -> None:
    """Raise `UsageError` if `config` cannot train on an environment with `spec`."""
    if reason := config.algorithm.get_incompatibility(spec):
        compatible = [
            name for name, settings in ALGORITHMS.items() if not settings.get_incompatibility(spec)
        ]
        raise UsageError(
            f"{config.algorithm.name} does not fit {config.env.name}: it {reason}. "
            f"Presets that fit: {', '.join(compatible) or 'none'}."
        )
    config.algorithm.check_config(config)
    if config.learner.count > 1:
        _validate_data_parallelism(config)


def _validate_data_parallelism(config: Config) -> None:
    count = config.learner.count
    algorithm = config.algorithm
    if reason := algorithm.single_learner_reason:
        raise UsageError(f"{algorithm.name} cannot use learner.count={count}: it {reason}")
    if config.runner == "local" or ":" in config.learner.device:
        raise UsageError(
            f"learner.count={count} needs runner=ray, and a learner.device without a GPU index"
        )
    batch_size = algorithm.get_batch_size()
    if batch_size and batch_size % count:
        raise UsageError(
            f"algorithm.batch_size={batch_size} must be divisible by learner.count={count}"
        )
