"""The interface of a batch of environments."""

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_actors.envs.space_conversion import find_mask_leaf
from qfleet_core.data.messages import Stats
from qfleet_core.errors import RunError, UsageError, format_user_error
from qfleet_core.run_plan import EnvCall
from qfleet_core.specs import EnvironmentSpec, ObservationSpec
from qfleet_core.utils.retry import ConsecutiveFailureCounter

Info = dict[str, Any]


@dataclass
class StepResult:
    """One step of every environment. Each array has the environments as its first axis.

    Attributes:
        leaves: The leaves of the observations, followed by the flat action masks if there are any.
        reward: The rewards.
        terminated: Gymnasium's `terminated`.
        truncated: Gymnasium's `truncated`.
        failed: True for environments that failed and were rebuilt; their observation is the first
            of a new episode. None if none failed.
        final_leaves: With same-step autoreset, if an episode was truncated: like `leaves`, but with
            the final observations of such episodes.
    """

    leaves: list[np.ndarray]
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    failed: np.ndarray | None = None
    final_leaves: list[np.ndarray] | None = None


class BatchedEnv(ABC):
    """Environments that step together, and reset automatically.

    The step after an episode's end ignores its action, resets the environment and has reward 0. If
    `is_same_step`, the last step of an episode instead returns the next one's first observation.
    A call may overwrite the arrays that the previous call returned.

    Attributes:
        env_count: The number of environments.
        spec: Their spaces. `spec.has_action_mask` is known after the first `reset`.
        max_episode_steps: Their time limit, if it is known.
        recovery_policy: Handles their failures.
        lives: Each environment's `info["lives"]`, if it is tracked.
        is_same_step: Whether the autoreset mode is same-step, instead of next-step.
        active_indices: The environments that must be stepped. The others may be skipped.
        env_calls: The method calls that they have taken, and that a rebuilt one takes again.
    """

    def __init__(
        self,
        env_count: int,
        spec: EnvironmentSpec,
        max_episode_steps: int | None,
        recovery_policy: RecoveryPolicy,
    ) -> None:
        self.env_count = env_count
        self.spec = spec
        self.max_episode_steps = max_episode_steps
        self.recovery_policy = recovery_policy
        self.is_same_step = False
        self.lives: np.ndarray | None = None
        self.active_indices: Collection[int] = range(env_count)
        self.env_calls: list[EnvCall] = []
        self._seed = 0
        self._step_count = 0
        self._rebuild_counts = Counter[int]()
        self._failure_counters = defaultdict[int, ConsecutiveFailureCounter](
            ConsecutiveFailureCounter
        )
        self._last_failure_steps: dict[int, int] = {}

    @abstractmethod
    def reset(self, seed: int) -> list[np.ndarray]:
        """Reset environment i with `seed + i`. Return leaves, as in `StepResult.leaves`."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> StepResult:
        """Step with `actions` of shape [env_count, *spec.action.shape]."""

    @abstractmethod
    def get_info(self, index: int) -> Info:
        """Return the `info` of one environment's last step."""

    @abstractmethod
    def render(self) -> Any:
        """Return the first environment's rendering."""

    @abstractmethod
    def close(self) -> None:
        """Close all environments. It is safe to call twice."""

    @abstractmethod
    def get_state(self) -> Any:
        """Return JSON-serializable state for `restore_state`, or None if there is no such state."""

    @abstractmethod
    def restore_state(self, state: Any) -> bool:
        """Return whether every environment is back in `state`. If not, they need a `reset`."""

    @abstractmethod
    def _get_action_mask(self, index: int) -> Any:
        """Return one environment's current action mask, or None. It must not call that one."""

    @abstractmethod
    def _send_calls(self, calls: Sequence[EnvCall]) -> None:
        """Have every environment take `calls`."""

    def call_envs(self, calls: Sequence[EnvCall]) -> None:
        """Have every environment take `calls`. Raises `RunError` if one of them fails."""
        self._send_calls(calls)
        self.env_calls += calls

    def get_numeric_info(self, index: int) -> Stats:
        """Return the finite numbers and booleans in `get_info(index)`."""
        return {
            str(key): float(value)
            for key, value in self.get_info(index).items()
            if isinstance(value, Real | np.bool_) and math.isfinite(value)
        }

    def _recover_env(
        self, index: int, error: BaseException, rebuild_env: Callable[[int], None]
    ) -> None:
        """Handle a failure. `rebuild_env` gets a new seed each time, in case the seed caused it."""

        def rebuild_with_new_seed() -> None:
            self._rebuild_counts[index] += 1
            rng = np.random.default_rng([self._seed + index, self._rebuild_counts[index]])
            rebuild_env(int(rng.integers(2**30)))

        failure_counter = self._failure_counters[index]
        if self._step_count > self._last_failure_steps.get(index, 0) + 1:
            failure_counter.reset()  # It has completed a step since its last failure.
        self._last_failure_steps[index] = self._step_count
        self.recovery_policy.handle_failure(error, failure_counter, rebuild_with_new_seed)

    def _detect_action_mask(self) -> None:
        """Record in `spec` whether the first environment has a mask after its reset, and where."""
        if not self.spec.action.choice_counts:
            return
        if self._get_action_mask(0) is not None:
            self.spec = replace(self.spec, has_action_mask=True)
        elif (leaf_index := find_mask_leaf(self.spec)) is not None:
            self.spec = replace(self.spec, has_action_mask=True, mask_leaf_index=leaf_index)

    def _append_action_masks(
        self, leaves: list[np.ndarray], is_done: np.ndarray | bool = False
    ) -> list[np.ndarray]:
        """Return `leaves` and, if actions are masked, the masks [env_count, choices].

        Raises:
            RunError: If an environment has no legal action, unless it `is_done`.
        """
        if not self.spec.has_action_mask:
            return leaves
        action_spec = self.spec.action
        masks = np.zeros((self.env_count, sum(action_spec.choice_counts)), bool)
        leaf_index = self.spec.mask_leaf_index
        for index in range(self.env_count):
            mask = self._get_action_mask(index) if leaf_index is None else leaves[leaf_index][index]
            if mask is not None:
                masks[index] = action_spec.flatten_mask(mask)
        has_legal_action = action_spec.has_legal_action(masks)
        if not (has_legal_action | is_done).all():
            raise RunError(
                "the action mask is missing or allows no action, but the episode has not ended"
            )
        masks[~has_legal_action] = True
        return [*leaves, masks]


def apply_env_calls(get_method: Callable[[str], Callable], calls: Sequence[EnvCall]) -> None:
    """Make `calls` with the methods that `get_method` finds, or raise `RunError`."""
    for name, arguments in calls:
        try:
            get_method(name)(*copy.deepcopy(arguments))
        except Exception as error:
            raise RunError(f"call_envs({name!r}) failed. {format_user_error(error)}") from error


def get_time_limit(env: Any, max_episode_steps: int | None) -> int | None:
    """Return `max_episode_steps` or, without it, the time limit that `env` is registered with."""
    return max_episode_steps or (env.spec.max_episode_steps if env.spec else None)


def convert_scalars(values: Any, dtype: type) -> np.ndarray:
    """Return a vector of `dtype` for one number, array of size 1 or tensor per environment."""
    try:
        return np.array(values, dtype).reshape(len(values))
    except ValueError, TypeError, RuntimeError:  # Their shapes differ, or a tensor needs `item`.
        return np.array([convert_scalar(value) for value in values], dtype)


def convert_scalar(value: Any) -> float:
    """Return a number, an array or list of size 1, or a tensor, as a float."""
    return float(value.item() if hasattr(value, "item") else np.asarray(value).item())


def check_integer_leaf(leaf: ObservationSpec, values: Any) -> None:
    """Raise `UsageError` if the integer dtype of `leaf` cannot represent `values`."""
    array = np.asarray(values)
    if array.dtype != leaf.dtype:
        with np.errstate(invalid="ignore"):
            is_changed = array.astype(leaf.dtype) != array
        if is_changed.any():
            raise UsageError(
                f"{leaf.name} contains {array[is_changed][0]}, which its space's dtype, "
                f"{leaf.dtype}, cannot represent. Declare the space with a dtype that can."
            )
