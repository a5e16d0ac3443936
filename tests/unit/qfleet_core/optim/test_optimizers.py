import copy
from functools import partial

import pytest
import torch
from torch import nn

from qfleet_core.algorithm_settings import GradientSettings
from qfleet_core.optim.flat_weights import FlatWeights, compute_flat_gradient
from qfleet_core.optim.optimizers import create_optimizer

TORCH_OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "rmsprop": partial(torch.optim.RMSprop, alpha=0.95, eps=0.01, centered=True),
    "sgd": torch.optim.SGD,
}


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_optimizer_over_many_steps_matches_torch(name):
    torch.manual_seed(0)
    network = nn.Linear(3, 2)
    reference = copy.deepcopy(network)
    settings = GradientSettings(name="test", optimizer=name)
    optimizer = create_optimizer(settings, FlatWeights(network).vector)
    reference_optimizer = TORCH_OPTIMIZERS[name](reference.parameters(), lr=1e-3)
    for inputs in torch.randn(50, 4, 3):
        gradient = compute_flat_gradient(network(inputs).square().sum(), [*network.parameters()])
        optimizer.apply_gradient(gradient, torch.tensor(1e-3))
        reference_optimizer.zero_grad()
        reference(inputs).square().sum().backward()
        reference_optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())
