"""Replays a static function's CUDA kernels with one launch."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.utils.trees import list_leaves, list_matching_leaves, map_leaves

# Eager calls before the capture, in which libraries allocate their workspaces.
WARMUP_CALLS = 3


class CudaGraphFunction:
    """Wraps a static function. It is captured as a CUDA graph after `WARMUP_CALLS` calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._call_count = 0
        self._stream = torch.cuda.Stream(priority=torch.cuda.current_stream().priority)
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Any) -> Any:
        """Return the function's outputs, as new tensors."""
        self._call_count += 1
        if self._call_count <= WARMUP_CALLS:
            return self._run_on_capture_stream(inputs)
        if self._call_count == WARMUP_CALLS + 1:
            self._capture(inputs)
        sources = list_matching_leaves(self._inputs, inputs)
        for destination, source in zip(self._input_tensors, sources, strict=True):
            destination.copy_(source)
        self._graph.replay()
        return map_leaves(Tensor.clone, self._outputs)

    def _run_on_capture_stream(self, inputs: tuple) -> Any:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            outputs = self._function(*inputs)
        torch.cuda.synchronize()
        return outputs

    def _capture(self, inputs: tuple) -> None:
        """Record the kernels. Capturing does not run them."""
        # All graphs share the generator's state tensors, which inference mode would make read-only.
        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            self._inputs = map_leaves(Tensor.clone, inputs)
            self._input_tensors = list_leaves(self._inputs)
            # In the default mode, a CUDA call of NCCL's watchdog thread would abort the capture.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._outputs = self._function(*self._inputs)


class CudaGraphExecutor(Executor):
    """Captures static functions as CUDA graphs, on the current device."""

    def wrap_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Return a `CudaGraphFunction`."""
        return cast("Callable[P, R]", CudaGraphFunction(function))
