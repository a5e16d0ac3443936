"""A3C (Mnih et al., 2016, arXiv:1602.01783).

Each actor computes the gradient of its own rollout, and the learner applies it on arrival.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithm_settings import A3CSettings
from qfleet_core.algorithms.base import Adder, Algorithm, GradientUpdater, UpdateResult
from qfleet_core.algorithms.policy_gradient import (
    StochasticPolicy,
    build_rollout,
    build_training_batch,
    compute_actor_critic_loss,
    update_value_normalizer,
)
from qfleet_core.algorithms.staleness import StalenessFilter
from qfleet_core.data.batches import GradientBatch
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.networks.base import Network
from qfleet_core.optim.flat_weights import compute_flat_gradient, list_trainable_parameters
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.trees import map_leaves


class GradientAdder(Adder):
    """Sends the gradient of each segment's actor-critic loss, instead of the segment."""

    network: ActorCritic

    def build_experience(
        self, trajectory: Trajectory, weights_version: int
    ) -> GradientBatch[np.ndarray] | None:
        """Return the gradient, or None if the segment has no valid step."""
        if not trajectory.valid.any():
            return None
        network = self.network
        settings = cast(A3CSettings, self.plan.config.algorithm)
        rollout = map_leaves(torch.from_numpy, build_rollout(network, trajectory, settings.gamma))
        batch = build_training_batch(network, rollout, settings.gamma, settings.gae_lambda)
        if self.plan.is_untrained(weights_version):
            network.value_head.initialize_scale(batch.valid_value_targets)
        loss, metrics = compute_actor_critic_loss(network, batch, settings)
        variance, mean = torch.var_mean(batch.valid_value_targets, correction=0)
        message = GradientBatch(
            gradient=compute_flat_gradient(loss, list_trainable_parameters(network)),
            weights_version=torch.tensor(weights_version),
            value_targets=torch.stack([mean - variance.sqrt(), mean + variance.sqrt()]),
            metrics={name: metrics[name].mean() for name in ("loss", "q", "entropy")},
        )
        return map_leaves(lambda tensor: tensor.numpy()[None], message)


class A3CUpdater(GradientUpdater):
    """Applies the actors' gradients with one shared optimizer."""

    network: ActorCritic

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        super().__init__(network, plan, learner_group, executor)
        self.staleness_filter = StalenessFilter(plan)

    def update(self, batch: GradientBatch[Tensor]) -> UpdateResult:
        """Apply the gradient, unless it is too stale."""

        def apply_gradient() -> UpdateResult:
            update_value_normalizer(self.network, batch.value_targets, self.is_untrained)
            return self.take_step(batch.gradient[0])

        staleness = self.update_count - int(batch.weights_version)
        result = self.staleness_filter.train_if_recent(staleness, apply_gradient)
        return UpdateResult(batch.metrics | result.metrics)

    def compute_step(self, batch: Tensor) -> UpdateResult:
        """Take one optimizer step with the flat gradient `batch`."""
        return UpdateResult({"grad_norm": self.main_group.apply_gradient(batch.clone())})


A3C = Algorithm(ActorCritic, StochasticPolicy, A3CUpdater, adder=GradientAdder, static_step=True)
