"""Chooses the fastest way to repeat a recorded operator call on the same memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfleet_core.acceleration.torch_internals import find_tensors, mutates_arguments

type Kernel = Callable[[], object]


class OperatorCall(NamedTuple):
    """One call of an ATen operator, with the tensors that it read and wrote."""

    operator: Any
    args: tuple
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        """The operator's name without its overload, such as `addmm`."""
        return self.operator.overloadpacket.__name__

    @property
    def is_random(self) -> bool:
        """Whether it draws random numbers."""
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def has_side_effect(self) -> bool:
        """Whether it changes an argument or the random generator."""
        return self.is_random or mutates_arguments(self.operator)

    @property
    def input_storages(self) -> set[int]:
        """The storages of its arguments."""
        return get_storage_addresses((self.args, self.kwargs))

    @property
    def output_storages(self) -> set[int]:
        """The storages of its results or, if it returns none, of its positional arguments."""
        return get_storage_addresses(self.result) or get_storage_addresses(self.args)


def get_storage_addresses(tree: Any) -> set[int]:
    """Return the address of the storage of each tensor in `tree`. Views share one."""
    return {tensor.untyped_storage().data_ptr() for tensor in find_tensors(tree)}


def select_kernel(call: OperatorCall, live_storages: set[int]) -> Kernel:
    """Return a function that repeats `call`, and writes its results to the recorded tensors.

    Args:
        call: The recorded call.
        live_storages: The storages that later calls read. Other results need not be written.
    """
    operator, args, kwargs, result = call
    name = call.name
    if name in ("_to_copy", "clone"):
        return partial(result.copy_, args[0])
    if mutates_arguments(operator):
        return partial(getattr(Tensor, name, operator), *args, **kwargs)
    if isinstance(result, Tensor):
        if _has_torch_function(call, out=torch.empty_like(result)):
            return partial(getattr(torch, name), *args, **kwargs, out=result)
        if "grad_input" in operator.overloadpacket.overloads():
            return partial(operator.overloadpacket.grad_input, *args, **kwargs, grad_input=result)
    function = getattr(torch, name) if _has_torch_function(call) else operator
    compute = partial(function, *args, **kwargs)
    if isinstance(result, Tensor):
        return lambda: result.copy_(compute())
    live_results = [
        (index, tensor)
        for index, tensor in enumerate(result)
        if live_storages & get_storage_addresses(tensor)
    ]

    def compute_and_copy() -> None:
        results = compute()
        for index, tensor in live_results:
            tensor.copy_(results[index])

    return compute_and_copy


def _has_torch_function(call: OperatorCall, **extra_kwargs: Tensor) -> bool:
    """Return whether `torch.<name>`, which has less overhead, accepts the call's arguments."""
    if call.is_random:
        return False  # A trial call would consume random numbers.
    try:
        getattr(torch, call.name)(*call.args, **call.kwargs, **extra_kwargs)
    except AttributeError, TypeError, RuntimeError:
        return False
    return True
