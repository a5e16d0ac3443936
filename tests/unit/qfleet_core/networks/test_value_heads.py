import numpy as np
import pytest
import torch

from qfleet_core.networks.value_heads import CategoricalHead, QuantileHead, project_distribution


def test_project_distribution_on_between_and_beyond_atoms_preserves_probability():
    positions = torch.tensor([[0.0], [0.25], [5.0]]).expand(3, 3)
    projected = project_distribution(positions, torch.full((3, 3), 1 / 3), atom_count=3)
    np.testing.assert_allclose(projected, [[0, 1, 0], [0, 0.75, 0.25], [0, 0, 1]], atol=1e-6)


def test_categorical_head_with_reward_above_its_support_targets_the_last_atom():
    prediction = torch.linspace(0, 1, 100).softmax(0)[None]
    result = CategoricalHead(100, support=(0, 200)).compute_loss(
        prediction,
        next_prediction=torch.full((1, 100), 0.01),
        reward=torch.tensor([500.0]),
        discount=torch.tensor([0.0]),
    )
    assert result.losses.item() == pytest.approx(-prediction[0, -1].log().item(), abs=1e-4)
    # The target is 300 above the support, whose half-width is 100.
    assert result.metrics["clipped"].item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("prediction", "target", "expected"),
    [
        # The errors are (1, 3) for the quantile at 1/4, and (-1, 1) for the one at 3/4.
        ([0.0, 2.0], [1.0, 3.0], (0.25 + 0.75) / 2 + (0.25 + 0.75) / 2),
        ([0.0, 4.0], [1.0, 1.0], 0.25 * 1 + 0.25 * 3),
    ],
)
def test_quantile_head_with_two_quantiles_computes_the_pinball_loss(prediction, target, expected):
    loss = QuantileHead(2).compute_distance(torch.tensor([prediction]), torch.tensor([target]))
    assert loss.item() == pytest.approx(expected)
