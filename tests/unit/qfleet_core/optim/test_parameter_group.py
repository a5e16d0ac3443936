from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from qfleet_core.acceleration.executors import EagerExecutor, RecordingExecutor
from qfleet_core.algorithm_settings import ALGORITHMS, A2CSettings, GradientSettings
from qfleet_core.algorithms.base import Algorithm, Updater, UpdateResult
from qfleet_core.algorithms.policy_gradient import StochasticPolicy
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.optim.optimizers import SGD, Adam
from qfleet_learner.learner import Learner
from tests.support.components import create_actor, create_plan
from tests.support.envs import ConstantEnv
from tests.support.updaters import build_updater, create_continuous_env, create_updater

create_adam = partial(Adam, epsilon=1e-8)
GRADIENT_ALGORITHMS = [
    name for name, settings in ALGORITHMS.items() if issubclass(settings, GradientSettings)
]


class ThreeGroupUpdater(Updater):
    """Trains both output layers and a learner-only critic. Every gradient equals the batch."""

    def __init__(self, network, plan, learner_group, executor):
        super().__init__(network, plan, learner_group, executor)
        self.critic = nn.Linear(2, 1)
        nn.init.ones_(self.critic.bias)
        self.add_parameter_group("policy", network.policy_layer, SGD, needed_by_actors=True)
        self.add_parameter_group(
            "value",
            network.value_layer,
            create_adam,
            needed_by_actors=True,
            learning_rate_scale=0.1,
        )
        self.add_parameter_group(
            "critic", self.critic, create_adam, needed_by_actors=False, learning_rate_scale=0.5
        )

    def compute_step(self, batch):
        metrics = {}
        for name, group in self.parameter_groups.items():
            loss = batch * sum(parameter.sum() for parameter in group.parameters)
            metrics[name] = group.minimize_loss(loss)
        return UpdateResult(metrics)


THREE_GROUP_ALGORITHM = Algorithm(ActorCritic, StochasticPolicy, ThreeGroupUpdater, A2CSettings)


@pytest.fixture
def plan():
    name = f"{__name__}:THREE_GROUP_ALGORITHM"
    return create_plan(ConstantEnv, algorithm__name=name, algorithm__lr=0.1, learner__device="cpu")


def get_biases(updater):
    """Return the first bias of the policy layer, of the value layer and of the critic."""
    layers = (updater.network.policy_layer, updater.network.value_layer, updater.critic)
    return [layer.bias[0].item() for layer in layers]


@pytest.mark.parametrize("executor_class", [EagerExecutor, RecordingExecutor])
def test_parameter_groups_step_with_their_own_optimizers_and_learning_rates(plan, executor_class):
    updater = Learner(plan, executor=executor_class()).updater
    hidden_weight = updater.network.policy_mlp.layers[0].weight
    expected_hidden_weight = hidden_weight.clone()
    # SGD moves by the rate times the gradient. With a constant gradient, Adam moves by the rate.
    updater.update(torch.tensor(3.0))
    assert get_biases(updater) == pytest.approx([-0.3, -0.01, 0.95], rel=1e-4)
    updater.set_learning_rate(0.2)
    updater.update(torch.tensor(3.0))
    assert get_biases(updater) == pytest.approx([-0.9, -0.03, 0.85], rel=1e-4)
    assert hidden_weight.equal(expected_hidden_weight)


def test_learner_only_group_is_absent_from_the_published_weights(plan):
    learner = Learner(plan)
    before = learner.get_weights()
    learner.updater.parameter_groups["critic"].minimize_loss(learner.updater.critic.bias.sum())
    weights = learner.get_weights()
    assert learner.updater.critic.bias.item() == pytest.approx(0.95)
    assert weights.manifest == create_actor(plan).flat_weights.manifest
    np.testing.assert_array_equal(weights.values, before.values)


def test_parameter_groups_in_checkpoint_have_prefixed_keys_and_are_restored(plan):
    learner = Learner(plan)
    learner.updater.update(torch.tensor(3.0))
    arrays = learner.get_state().to_arrays()
    assert arrays.keys() - {"weights", "manifest", "updates", "random"} == {
        "group.value.adam_mean",
        "group.value.adam_square",
        "group.value.adam_decay",
        "group.critic.adam_mean",
        "group.critic.adam_square",
        "group.critic.adam_decay",
        "group.critic.weights",
    }
    restored = Learner(plan, LearnerState.from_arrays(arrays))
    assert get_biases(restored.updater) == pytest.approx([-0.3, -0.01, 0.95], rel=1e-4)
    for updater in (learner.updater, restored.updater):
        updater.update(torch.tensor(-1.0))  # Adam's step now depends on its restored moments.
    np.testing.assert_equal(restored.get_state().to_arrays(), learner.get_state().to_arrays())


def test_add_parameter_group_with_existing_name_raises(plan):
    updater = build_updater(plan)
    with pytest.raises(ValueError, match="already a parameter group named 'policy'"):
        updater.add_parameter_group("policy", nn.Linear(1, 1), SGD, needed_by_actors=False)


def test_add_parameter_group_named_main_outside_the_network_raises(plan):
    updater = build_updater(plan)
    with pytest.raises(ValueError, match="'main' is reserved for a group of the network"):
        updater.add_parameter_group("main", nn.Linear(1, 1), SGD, needed_by_actors=False)


def test_add_parameter_group_with_module_on_wrong_side_of_the_network_raises(plan):
    updater = build_updater(plan)
    with pytest.raises(ValueError, match="needed_by_actors=True, so its module must be inside"):
        updater.add_parameter_group("new", nn.Linear(1, 1), SGD, needed_by_actors=True)
    with pytest.raises(ValueError, match="needed_by_actors=False, so its module must be outside"):
        updater.add_parameter_group("new", updater.network.value_mlp, SGD, needed_by_actors=False)
    assert "new" not in updater.parameter_groups


def test_add_parameter_group_with_nonconsecutive_submodules_raises(plan):
    updater = build_updater(plan)
    module = nn.ModuleList([updater.network.policy_mlp, updater.network.policy_layer])
    with pytest.raises(ValueError, match="not consecutive parameters"):
        updater.add_parameter_group("new", module, SGD, needed_by_actors=True)


@pytest.mark.parametrize("name", GRADIENT_ALGORITHMS)
def test_main_group_of_every_algorithm_clips_its_gradient(name):
    env = ConstantEnv if "discrete" in ALGORITHMS[name].action_kinds else create_continuous_env
    settings = {"algorithm__optimizer": "sgd", "algorithm__lr": 1, "algorithm__max_grad_norm": 1}
    group = create_updater(env, name, **settings).main_group
    parameters = group.optimizer.parameters.zero_()
    gradient = torch.zeros_like(parameters)
    gradient[:2] = torch.tensor([3.0, 4.0])
    assert group.apply_gradient(gradient) == 5
    assert parameters[:2].tolist() == pytest.approx([-0.6, -0.8])
