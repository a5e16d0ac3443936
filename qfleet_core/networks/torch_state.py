"""Makes qfleet's computations independent of the process-wide state of torch and NumPy."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RANDOM_FUNCTIONS = (Tensor.uniform_, Tensor.normal_, torch.rand, torch.randn, torch.randperm)


@contextmanager
def use_standard_settings() -> Iterator[None]:
    """Undo, within this context, the settings that an environment or the caller may have changed.

    Those are torch's default dtype, default device and gradient mode, and NumPy's error handling.
    """
    with ExitStack() as stack:
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        yield


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormal numbers as 0 in this thread. They can slow a CPU down many times over."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


class GeneratorMode(TorchFunctionMode):
    """A context in which this thread initializes weights from `generator`, not the global one."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        takes_generator = "generator" in kwargs or function in _RANDOM_FUNCTIONS
        if takes_generator and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return function(*args, **kwargs)
