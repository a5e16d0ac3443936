import pytest
import torch
from torch import nn

from qfleet_core.networks.q_network import QNetwork, combine_dueling_streams
from tests.support.components import create_plan


def test_combine_dueling_streams_centers_the_advantages_of_each_state_separately():
    advantage = torch.tensor([[1.0, 3.0], [10.0, 30.0]]).view(2, 1, 2, 1)
    q_values = combine_dueling_streams(torch.zeros(2, 1, 1, 1), advantage)
    assert q_values.view(2, 2).tolist() == [[-1, 1], [-10, 10]]


@pytest.mark.parametrize("dueling", [True, False])
@pytest.mark.parametrize("distribution", ["none", "quantile"])
def test_q_network_after_popart_rescaling_keeps_its_q_values(dueling, distribution):
    torch.manual_seed(0)
    plan = create_plan(algorithm__dueling=dueling, algorithm__distribution=distribution)
    network = QNetwork(plan.config, plan.spec)
    nn.init.normal_(network.output_layer.weight)
    observation = {"vector": torch.randn(5, 1, 4)}
    expected = network.q(observation)
    statistics = {"target": torch.tensor([300.0, 900.0])}
    network.value_head.update_statistics(statistics, [network.get_output_layer()], rate=0.5)
    assert network.value_head.scale > 100
    torch.testing.assert_close(network.q(observation), expected, atol=1e-3, rtol=0)
