import pytest
import torch

from qfleet_core.data.batches import GradientBatch
from tests.support.updaters import create_updater


def create_a3c_updater(**settings):
    """Return an updater whose parameters are all 0, with a learning rate of 0.1."""
    settings |= {"algorithm__max_grad_norm": None, "algorithm__lr": 0.1}
    updater = create_updater("CartPole-v1", "a3c", **settings)
    updater.main_group.optimizer.parameters.zero_()
    return updater


def apply_gradient(updater, first_element, weights_version):
    """Update with a gradient that is 0 but for its first element, and return the metrics."""
    gradient = torch.zeros(1, len(updater.main_group.optimizer.parameters))
    gradient[0, 0] = first_element
    batch = GradientBatch(
        gradient=gradient,
        weights_version=torch.tensor([weights_version]),
        value_targets=torch.ones(1, 2),
        metrics=dict.fromkeys(["loss", "q", "entropy"], torch.zeros(1)),
    )
    return updater.update(batch).metrics


def test_a3c_updater_applies_each_gradient_once_with_one_optimizer():
    sgd_updater = create_a3c_updater(algorithm__optimizer="sgd")
    adam_updater = create_a3c_updater()
    for updater in (sgd_updater, adam_updater):
        stalenesses = [apply_gradient(updater, element, 0)["staleness"] for element in (1, 2, 3)]
        assert stalenesses == [0, 1, 2]
    assert sgd_updater.weights.vector[0].item() == pytest.approx(-0.6)
    assert adam_updater.get_state_tensors()["adam_decay"][0].item() == pytest.approx(0.9**3)


def test_a3c_updater_above_max_staleness_drops_and_counts_the_gradient():
    updater = create_a3c_updater(algorithm__optimizer="sgd", algorithm__max_staleness=1)
    metrics = [apply_gradient(updater, 1, version) for version in (0, 0, 0, 1)]
    assert updater.update_count == 3
    assert metrics[-1]["stale_dropped"] == 1
    assert updater.weights.vector[0].item() == pytest.approx(-0.3)
