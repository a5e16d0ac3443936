"""Every use of a private or experimental torch API. Check this module when torch is upgraded."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class OperatorObserver(TorchDispatchMode):
    """A context in which each ATen operator call goes to `run_operator(operator, args, kwargs)`."""

    def __init__(self, run_operator: Callable[[Any, tuple, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run_operator = run_operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return self._run_operator(operator, args, kwargs or {})


def mutates_arguments(operator: Any) -> bool:
    """Return whether an ATen `operator` writes to one of its arguments."""
    return operator._schema.is_mutable


def find_tensors(arguments: Any) -> list[Tensor]:
    """Return the tensors in an operator's nested `arguments` or results."""
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def detach_tensors(arguments: Any) -> Any:
    """Return an operator's nested `arguments` or results with each tensor detached."""
    return tree_map_only(Tensor, Tensor.detach, arguments)


def trace_function(
    function: Callable[..., Any], inputs: list[Tensor], symbolic_shapes: bool = False
) -> torch.fx.GraphModule:
    """Return the ATen operators of `function(*inputs)` as a graph, including any autograd calls.

    Args:
        function: Tensors that it captures become constants of the graph.
        inputs: Example inputs.
        symbolic_shapes: Whether the graph accepts other sizes. If False, `function` really runs.
    """
    from torch.fx.experimental.proxy_tensor import make_fx  # It is slow to import.

    if symbolic_shapes:
        return make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*inputs)
    return make_fx(function)(*inputs)


def compile_graph(
    graph_module: torch.fx.GraphModule, inputs: list[Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    """Compile `graph_module` with Inductor, for inputs shaped like `inputs`."""
    from torch._inductor import compile as compile_with_inductor  # It is slow to import.

    return compile_with_inductor(graph_module, inputs, options)  # type: ignore[arg-type]


def set_local_thread_count(count: int) -> None:
    """Use `count` threads for this thread's operations. `torch.set_num_threads` affects others."""
    torch.get_num_threads()  # A thread's first call of torch applies the process's default.
    libraries = ctypes.CDLL(torch._C.__file__)
    libraries.omp_set_num_threads(count)
    if torch.backends.mkl.is_available():
        libraries.MKL_Set_Num_Threads_Local(count)
