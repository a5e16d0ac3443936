"""The interface that decides how tensor functions run, and its two CPU implementations.

`cuda_graph` has the one for a GPU, and the learner adds one that compiles the step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, cast

from qfleet_core.acceleration.recorded_function import RecordedFunction
from qfleet_core.networks.adapters import Tensors


class StepOwner(Protocol):
    """What an executor needs from an `Updater`."""

    update_count: int

    def compute_step(self, batch: Any) -> Any:
        """Run one update."""
        ...

    def get_state_tensors(self) -> Tensors:
        """Return every tensor that `compute_step` changes."""
        ...


class Executor(ABC):
    """Wraps functions whose arguments and results are trees of tensors.

    Every executor but `EagerExecutor` runs a function's Python code only in its first calls, and
    then repeats the tensor operations. So the function must be *static*:

    - Its inputs have the same structure, shapes and dtypes in every call.
    - It never reads a tensor's value in Python: no `.item()`, `.nonzero()` or `if tensor:`.
    - All state that it reads or changes is in tensors that are updated in place. A Python number,
      such as a counter, would keep the value that it had in the first call.
    """

    @abstractmethod
    def wrap_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Return a function with the same results and side effects as `function`."""

    def wrap_step(self, owner: StepOwner) -> Callable[[Any], Any]:
        """Return a function with the same results and side effects as `owner.compute_step`."""
        return self.wrap_function(owner.compute_step)

    def get_unwrapped_step(self, owner: StepOwner, step_count: int) -> Callable[[Any], Any] | None:
        """Return the step for the next `step_count` updates, to call inside a wrapped function.

        None means that they must go through `wrap_step`.
        """
        return owner.compute_step


class EagerExecutor(Executor):
    """Runs functions as ordinary PyTorch code, so they need not be static."""

    def wrap_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Return `function` itself."""
        return function


class RecordingExecutor(Executor):
    """Replays the recorded operator calls of a static function, on the CPU."""

    def wrap_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Return a `RecordedFunction`."""
        return cast("Callable[P, R]", RecordedFunction(function))
