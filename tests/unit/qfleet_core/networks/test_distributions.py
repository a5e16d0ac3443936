import pytest
import torch

from qfleet_core.networks.distributions import MultiCategorical
from tests.support.components import create_plan
from tests.support.updaters import create_three_action_env


def test_multi_categorical_with_masked_action_has_finite_entropy_and_gradient():
    distribution = MultiCategorical(create_plan(create_three_action_env, "ppo").spec)
    output = torch.zeros(1, 3, requires_grad=True)
    logits = distribution(output, {"mask": torch.tensor([[[[True, False, True]]]])})
    _, entropy = distribution.compute_log_prob_and_entropy(logits, torch.tensor([[0]]))
    assert entropy.item() == pytest.approx(0.6931, abs=1e-4)  # log 2
    assert torch.autograd.grad(entropy.sum(), output)[0].isfinite().all()
