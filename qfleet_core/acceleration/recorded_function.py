"""Records a function's operator calls once, then replays them on the same memory.

On a CPU, a small network spends most of its time in Python, autograd and allocation. Replaying
skips all three, gives bit-identical results, and needs no compiler.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qfleet_core.acceleration.kernel_selection import (
    Kernel,
    OperatorCall,
    get_storage_addresses,
    select_kernel,
)
from qfleet_core.acceleration.torch_internals import (
    OperatorObserver,
    detach_tensors,
    mutates_arguments,
)
from qfleet_core.utils.trees import list_leaves, list_matching_leaves, map_leaves


class RecordedFunction:
    """Wraps a static function (see `Executor`). The first call records; later calls replay."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._lock = threading.Lock()  # Every call uses the same memory.
        self._kernels: list[Kernel] | None = None

    def __call__(self, *inputs: Any) -> Any:
        """Return the function's outputs, as new tensors."""
        with self._lock:
            if self._kernels is None:
                self._kernels = self._record(inputs)
            else:
                self._replay(inputs, self._kernels)
            return map_leaves(Tensor.clone, self._outputs)

    def _replay(self, inputs: tuple, kernels: list[Kernel]) -> None:
        sources = list_matching_leaves(self._inputs, inputs)
        with torch.inference_mode():
            for destination, source in zip(self._input_tensors, sources, strict=True):
                destination.copy_(source)
            for kernel in kernels:
                kernel()

    def _record(self, inputs: tuple) -> list[Kernel]:
        """Run the function, and return the kernels that its outputs and side effects need."""
        calls: list[OperatorCall] = []

        def run_operator(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
            _check_recordable(operator)
            result = operator(*args, **kwargs)
            if not _is_view(OperatorCall(operator, args, kwargs, result)):
                # Detach them, in case the function later reshapes these tensors in place.
                calls.append(OperatorCall(operator, *detach_tensors((args, kwargs, result))))
            return result

        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            self._inputs = map_leaves(Tensor.clone, inputs)
            self._input_tensors = list_leaves(self._inputs)
            # The function gets its own containers, which it may modify.
            arguments = map_leaves(lambda tensor: tensor, self._inputs)
            with OperatorObserver(run_operator):
                outputs = self._function(*arguments)
            self._outputs = map_leaves(Tensor.detach, outputs)

        kernels = []
        live_storages = get_storage_addresses(list_leaves(self._outputs))
        for call in reversed(_remove_constant_calls(calls)):
            if call.has_side_effect or live_storages & get_storage_addresses(call.result):
                kernels.append(select_kernel(call, live_storages))
                live_storages |= call.input_storages
        return kernels[::-1]


def _check_recordable(operator: Any) -> None:
    if (
        torch.Tag.data_dependent_output in operator.tags
        or operator is torch.ops.aten.nonzero.default
    ):
        raise RuntimeError(
            f"{operator} depends on a tensor's values, which a static step must not do. "
            "Remove it, or set static_step=False in the Algorithm."
        )


def _is_view(call: OperatorCall) -> bool:
    """Return whether `call` only made a view, which stays valid without being replayed."""
    if torch.Tag.inplace_view in call.operator.tags:
        return True
    shares_storage = get_storage_addresses(call.result) <= call.input_storages
    return shares_storage and not mutates_arguments(call.operator)


def _remove_constant_calls(calls: list[OperatorCall]) -> list[OperatorCall]:
    """Return `calls` without those whose results are the same in every run, such as `zeros`."""
    mutated_storages: set[int] = set()
    for call in calls:
        if mutates_arguments(call.operator):
            mutated_storages |= call.output_storages
    constant_storages: set[int] = set()
    remaining_calls = []
    for call in calls:
        reads_only_shapes = call.name.startswith("new_") or call.name.endswith("_like")
        has_constant_inputs = reads_only_shapes or call.input_storages <= constant_storages
        is_mutated_later = call.output_storages & mutated_storages
        if has_constant_inputs and not call.has_side_effect and not is_mutated_later:
            constant_storages |= call.output_storages
        else:
            remaining_calls.append(call)
    return remaining_calls
