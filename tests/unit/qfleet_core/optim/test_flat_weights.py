import numpy as np
import pytest
import torch
from torch import nn

from qfleet_core.data.weights import Weights
from qfleet_core.errors import UsageError
from qfleet_core.optim.flat_weights import FlatWeights


def create_module(**layer_shapes):
    """Return a module with one linear layer of each (inputs, outputs), in the given order."""
    layers = [(name, nn.Linear(*shape, bias=False)) for name, shape in layer_shapes.items()]
    return nn.ModuleDict(layers)


def test_flat_weights_hold_trainable_parameters_first_and_only_stored_floats():
    module = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
    module[0].weight.requires_grad_(False)
    module.register_buffer("transient", torch.ones(3), persistent=False)
    assert FlatWeights(module).manifest == (
        ("0.bias", (2,)),
        ("1.weight", (2,)),
        ("1.bias", (2,)),
        ("0.weight", (2, 1)),
        ("1.running_mean", (2,)),
        ("1.running_var", (2,)),
    )


def test_load_weights_without_manifest_fills_the_tensors_in_order():
    module = create_module(first=(2, 1), second=(1, 2))
    FlatWeights(module).load_weights(Weights(0, np.float32([1, 2, 3, 4])))
    assert module.first.weight.tolist() == [[1, 2]]
    assert module.second.weight.tolist() == [[3], [4]]


def test_get_weights_returns_a_copy_that_an_equal_module_loads():
    source = FlatWeights(create_module(first=(2, 3)))
    expected = source.vector.clone()
    weights = source.get_weights(5)
    source.vector.zero_()
    destination = FlatWeights(create_module(first=(2, 3)))
    destination.load_weights(weights)
    assert weights.version == 5
    assert destination.vector.equal(expected)


@pytest.mark.parametrize(
    ("layer_shapes", "message"),
    [
        (
            {"second": (2, 3), "first": (2, 3)},
            r"first.weight of shape \[3, 2\] where the network has second.weight of shape \[3, 2\]",
        ),
        (
            {"first": (2, 3), "second": (3, 2)},
            r"second.weight of shape \[3, 2\] where the network has second.weight of shape \[2, 3",
        ),
        ({"first": (2, 3)}, r"second.weight of shape \[3, 2\] where the network has no tensor"),
        (
            {"first": (2, 3), "second": (2, 3), "third": (1, 1)},
            "no tensor where the network has third.weight",
        ),
    ],
    ids=["reordered", "transposed", "fewer tensors", "more tensors"],
)
def test_load_weights_with_other_manifest_raises_and_changes_nothing(layer_shapes, message):
    weights = FlatWeights(create_module(first=(2, 3), second=(2, 3))).get_weights(0)
    flat_weights = FlatWeights(create_module(**layer_shapes))
    expected = flat_weights.vector.clone()
    with pytest.raises(UsageError, match=message):
        flat_weights.load_weights(weights)
    assert flat_weights.vector.equal(expected)


@pytest.mark.parametrize("size", [1, 7])  # A single value would broadcast.
def test_load_weights_without_manifest_and_with_other_size_raises(size):
    with pytest.raises(UsageError, match=f"they have {size} values, and the network has 6"):
        FlatWeights(create_module(first=(2, 3))).load_weights(Weights(0, np.ones(size, "f")))


def test_get_slice_of_submodule_is_a_view_of_its_parameters():
    module = create_module(first=(2, 1), second=(1, 2), third=(1, 1))
    flat_weights = FlatWeights(module)
    flat_weights.vector.zero_()
    flat_weights.get_slice([module.second.weight]).fill_(1)
    assert flat_weights.vector.tolist() == [0, 0, 1, 1, 0]
    assert module.second.weight.tolist() == [[1], [1]]


def test_get_slice_of_nonconsecutive_or_foreign_parameters_raises():
    module = create_module(first=(2, 1), second=(1, 2), third=(1, 1))
    flat_weights = FlatWeights(module)
    for parameters in ([module.first.weight, module.third.weight], [nn.Linear(1, 1).weight], []):
        with pytest.raises(ValueError, match="not consecutive parameters of the network"):
            flat_weights.get_slice(parameters)
