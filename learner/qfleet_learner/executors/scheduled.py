"""Switches the update step to its compiled form once the run is long enough."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from qfleet_core.acceleration.executors import EagerExecutor, Executor, StepOwner
from qfleet_core.errors import format_error
from qfleet_learner.executors.inductor import compile_step

logger = logging.getLogger("qfleet")


class ScheduledExecutor(Executor):
    """Runs the step on `initial_executor`, and compiles it after `compile_threshold` updates.

    The switch comes at a fixed update count, so cold and warm compiler caches give the same run.

    Args:
        initial_executor: Runs the step until then, and all other functions throughout. On CUDA it
            also wraps the compiled step.
        device: The device of the step's tensors.
        compile_threshold: The last update that is not compiled.
    """

    def __init__(
        self, initial_executor: Executor, device: torch.device, compile_threshold: int
    ) -> None:
        self.initial_executor = initial_executor
        self.device = device
        self.compile_threshold = compile_threshold
        self._has_tried_compiling = False
        self._compiled_step: Callable[[Any], Any] | None = None

    @property
    def is_compiled(self) -> bool:
        """Whether the step now runs compiled."""
        return self._compiled_step is not None

    def get_unwrapped_step(self, owner: StepOwner, step_count: int) -> Callable[[Any], Any] | None:
        """Return the compiled or the plain step, or None if one of the updates compiles it."""
        if (
            not self._has_tried_compiling
            and owner.update_count + step_count > self.compile_threshold
        ):
            return None
        return self._compiled_step or owner.compute_step

    def wrap_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Wrap `function` with the initial executor."""
        return self.initial_executor.wrap_function(function)

    def wrap_step(self, owner: StepOwner) -> Callable[[Any], Any]:
        """Return a step that compiles itself in the first call past the threshold."""
        step = self.initial_executor.wrap_step(owner)

        def run_step(batch: Any) -> Any:
            nonlocal step
            if not self._has_tried_compiling and owner.update_count > self.compile_threshold:
                self._has_tried_compiling = True
                step = self._compile_step(owner, batch) or step
            return step(batch)

        return run_step

    def _compile_step(self, owner: StepOwner, batch: Any) -> Callable[[Any], Any] | None:
        """Return the compiled step, or None if compilation fails.

        The step that tracing takes is undone, so a resumed run that compiles again is unchanged.
        """
        logger.info("compiling the update step")
        is_cuda = self.device.type == "cuda"
        state = owner.get_state_tensors()
        saved_state = {name: tensor.clone() for name, tensor in state.items()}
        try:
            with torch.random.fork_rng(devices=[self.device] if is_cuda else []):
                compiled_step = compile_step(owner.compute_step, batch)
        except Exception as error:  # Most often, there is no C++ compiler.
            reason = format_error(error).splitlines()[0]
            logger.warning("compilation failed, so training continues without it: %s", reason)
            return None
        finally:
            for name, tensor in state.items():
                tensor.copy_(saved_state[name])
        self._compiled_step = compiled_step
        return (self.initial_executor if is_cuda else EagerExecutor()).wrap_function(compiled_step)
