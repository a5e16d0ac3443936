"""Compiles a whole update step, including its gradient and optimizer, as one Inductor graph.

`torch.compile` would break the graph at the gradient, and check guards on every call.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from qfleet_core.acceleration.torch_internals import compile_graph, trace_function
from qfleet_core.utils.trees import list_leaves, list_matching_leaves, replace_leaves


def compile_step(step: Callable[[Any], Any], batch: Any) -> Callable[[Any], Any]:
    """Return a compiled version of the static function `step`, for batches shaped like `batch`.

    Tracing runs `step` once, with its side effects.
    """
    example_result = None

    def run_on_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
        nonlocal example_result
        example_result = step(replace_leaves(batch, tensors))
        return tuple(list_leaves(example_result))

    example_inputs = [tensor.clone() for tensor in list_leaves(batch)]
    graph_module, state = _convert_constants_to_inputs(
        trace_function(run_on_tensors, example_inputs)
    )
    options = {
        # On a CPU, calling kernels from Python costs more than a small network's arithmetic.
        "cpp_wrapper": example_inputs[0].device.type == "cpu",
        "compile_threads": 1,
    }
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        kernel = compile_graph(graph_module, [*state, *example_inputs], options)

    def run_compiled(new_batch: Any) -> Any:
        inputs = [tensor.contiguous() for tensor in list_matching_leaves(batch, new_batch)]
        return replace_leaves(example_result, kernel(*state, *inputs))

    return run_compiled


def _convert_constants_to_inputs(
    graph_module: fx.GraphModule,
) -> tuple[fx.GraphModule, list[Tensor]]:
    """Turn each storage that was traced as a constant, such as the weights, into a graph input.

    Returns:
        The new graph, and the tensors to pass before its original inputs.
    """
    graph = graph_module.graph
    first_node = next(iter(graph.nodes))
    state: list[Tensor] = []
    placeholders: dict[int, fx.Node] = {}  # By storage address.
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(graph_module, node.target)
        if not tensor.is_contiguous():
            raise ValueError(f"the step uses a non-contiguous tensor of shape {list(tensor.shape)}")
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in placeholders:
            with graph.inserting_before(first_node):
                placeholders[storage.data_ptr()] = graph.placeholder(f"state{len(state)}")
            state.append(tensor.new_empty(0).set_(storage))
        start = tensor.storage_offset()
        with graph.inserting_before(node):
            slice_arguments = (placeholders[storage.data_ptr()], 0, start, start + tensor.numel())
            flat_view = graph.call_function(torch.ops.aten.slice.Tensor, slice_arguments)
            view = graph.call_function(torch.ops.aten.view.default, (flat_view, tensor.shape))
        node.replace_all_uses_with(view)
        graph.erase_node(node)
    for node in graph.nodes:
        node.meta.clear()  # Inductor infers the shapes again.
    return fx.GraphModule(torch.nn.Module(), graph), state
