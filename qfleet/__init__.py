"""qfleet: a distributed actor-learner trainer for reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

# It draws from `random` when it is imported, which must not happen after the caller has seeded.
import rich.style  # noqa: F401

from qfleet_core.errors import RunError, UsageError

__all__ = [
    "ActiveRun",
    "Callback",
    "Run",
    "RunError",
    "UsageError",
    "estimate_values",
    "evaluate",
    "follow_policy",
    "load_policy",
    "loggers",
    "settings",
    "train",
]

# These are imported on first use, so that `qfleet --help` needs no torch and `load_policy` no Ray.
_MODULES_BY_NAME = {
    "ActiveRun": "qfleet.callbacks.base",
    "Callback": "qfleet.callbacks.base",
    "Run": "qfleet.trainer.run_summary",
    "evaluate": "qfleet.evaluation.evaluate",
    "estimate_values": "qfleet.evaluation.value_estimation",
    "follow_policy": "qfleet.inference.policy",
    "load_policy": "qfleet.inference.policy",
    "train": "qfleet.trainer.api",
}

_SUBMODULES = ("loggers", "settings")

if TYPE_CHECKING:
    from qfleet import loggers, settings
    from qfleet.callbacks.base import ActiveRun, Callback
    from qfleet.evaluation.evaluate import evaluate
    from qfleet.evaluation.value_estimation import estimate_values
    from qfleet.inference.policy import follow_policy, load_policy
    from qfleet.trainer.api import train
    from qfleet.trainer.run_summary import Run
else:
    # Hidden from type checkers, which would otherwise accept any attribute.
    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"qfleet.{name}")
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'qfleet' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return __all__
