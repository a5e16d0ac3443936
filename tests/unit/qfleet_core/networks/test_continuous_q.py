import pytest
import torch

from qfleet_core.algorithms.base import build_network
from qfleet_core.networks.continuous_q import compute_quadratic_advantage
from tests.support.components import create_plan
from tests.support.updaters import create_constant_observation, create_continuous_env


def test_quadratic_advantage_multiplies_the_offset_by_the_transposed_factor():
    cholesky = torch.tensor([[[1.0, 0.0], [2.0, 3.0]]])
    assert compute_quadratic_advantage(cholesky, torch.tensor([[1.0, 1.0]])).item() == -9


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("q-sampling", {"algorithm__rounds": 6}), ("q-ascent", {"algorithm__ascent_steps": 20})],
)
@pytest.mark.parametrize("optimum", [(0.3, -0.45), (2.0, 0.1)])
def test_action_search_on_quadratic_q_finds_the_best_action_in_bounds(preset, settings, optimum):
    torch.manual_seed(0)
    plan = create_plan(create_continuous_env, preset, **settings)
    network = build_network(plan.config, plan.spec)
    optimum = torch.tensor(optimum)
    network.compute_score = lambda _, action: -(action - optimum).square().sum(-1, keepdim=True)
    with torch.inference_mode():
        action = network.select_greedy_action(create_constant_observation())
    torch.testing.assert_close(action[0], optimum.clamp(-1, 1), atol=0.03, rtol=0)
