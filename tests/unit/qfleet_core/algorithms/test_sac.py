import math

import pytest
import torch

from qfleet_core.networks.soft_actor_critic import sample_squashed_gaussian
from tests.support.updaters import create_continuous_env, create_transition_batch, create_updater

LOG_NORMALIZER = math.log(math.tau) / 2


def test_squashed_gaussian_log_prob_includes_derivative_of_tanh():
    # The samples are 0 and atanh(0.6), where the derivative of tanh is 1 and 0.64.
    mean = torch.tensor([[0.0, math.atanh(0.6) - 1]])
    log_std = torch.tensor([[1.0, 0.5]]).log()
    action, log_prob = sample_squashed_gaussian(mean, log_std, torch.tensor([[0.0, 2.0]]))
    assert action[0].tolist() == pytest.approx([0, 0.6])
    expected = -2 * LOG_NORMALIZER - 2**2 / 2 - math.log(0.5) - math.log(0.64)
    assert log_prob.item() == pytest.approx(expected)


def test_squashed_gaussian_where_tanh_saturates_has_finite_log_prob():
    zero = torch.zeros(1, 1)
    action, log_prob = sample_squashed_gaussian(torch.tensor([[50.0]]), zero, zero)
    assert action.item() == 1
    assert log_prob.item() == pytest.approx(-LOG_NORMALIZER + 100 - math.log(4))


def create_sac_updater(**settings):
    settings |= {"algorithm__batch_size": 2, "algorithm__distribution": "none"}
    return create_updater(create_continuous_env, "sac", **settings)


def create_batch(reward):
    return create_transition_batch([reward] * 2, [0.5, 0], action=[[0.0, 0.0]] * 2)


@pytest.mark.parametrize(("is_cautious", "next_value"), [(True, 2), (False, 4)])
def test_sac_target_adds_discounted_entropy_bonus_to_combined_critics(is_cautious, next_value):
    updater = create_sac_updater(algorithm__cautious=is_cautious)
    updater.target.critics.output_layer.bias.data.copy_(torch.tensor([[6.0], [2.0]]))
    updater.get_state_tensors()["mean_squared_reward"].fill_(400)
    assert updater.temperature[0].item() == pytest.approx(1)
    # Without noise, the next action is the mode of two standard normal distributions.
    target = updater.compute_step(create_batch(3.0)).target_statistics["target"]
    expected = [3 + 0.5 * (next_value + 2 * LOG_NORMALIZER), 3]
    assert target.flatten().tolist() == pytest.approx(expected * 2)


@pytest.mark.parametrize(("target_entropy", "direction"), [(-3, -1), (0.69, 1)])
def test_sac_temperature_moves_entropy_towards_its_target(target_entropy, direction):
    updater = create_sac_updater(algorithm__target_entropy=target_entropy)
    updater.network.policy.output_layer.bias.data[2:] = -0.8  # The entropy is -0.6 per dimension.
    updater.update(create_batch(1.0))
    initial_temperature = updater.temperature
    for _ in range(20):
        updater.update(create_batch(1.0))
    assert (updater.temperature - initial_temperature)[0].sign() == direction


def test_sac_with_scaled_rewards_learns_the_same_policy():
    policies = []
    for reward in (1.0, 1024.0):
        updater = create_sac_updater()
        for _ in range(20):
            updater.update(create_batch(reward))
        policies.append(updater.network.policy.output_layer.weight)
    assert policies[0].abs().max() > 1e-3
    torch.testing.assert_close(*policies)
