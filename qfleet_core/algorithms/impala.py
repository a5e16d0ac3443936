"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561): actors never wait for new weights.

V-trace corrects for the lag between the policy that acted and the one that learns.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithm_settings import ImpalaSettings
from qfleet_core.algorithms.base import Algorithm, UpdateResult
from qfleet_core.algorithms.on_policy import OnPolicyUpdater
from qfleet_core.algorithms.policy_gradient import (
    PolicyGradientBatch,
    RolloutAdder,
    StochasticPolicy,
    build_training_batch,
    compute_actor_critic_loss,
    compute_surrogate,
    flatten_sequences,
)
from qfleet_core.algorithms.ppo import compute_clipped_surrogate
from qfleet_core.algorithms.staleness import StalenessFilter
from qfleet_core.data.batches import RolloutBatch
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.networks.base import Network
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.run_plan import RunPlan


class VersionedRolloutAdder(RolloutAdder):
    """Labels each rollout with the version of the weights that collected it."""

    def build_experience(self, trajectory: Trajectory, weights_version: int) -> RolloutBatch:
        """Return the trajectory as a rollout with `weights_version`."""
        rollout = cast(RolloutBatch, super().build_experience(trajectory, weights_version))
        return rollout._replace(weights_version=np.full(len(rollout.valid), weights_version))


class ImpalaUpdater(OnPolicyUpdater):
    """Learns from each actor's segment when it arrives."""

    settings: ImpalaSettings  # type: ignore[assignment]

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        super().__init__(network, plan, learner_group, executor)
        segment_size = plan.config.actors.envs * plan.segment_length
        self._minibatch_size = min(self.settings.batch_size, segment_size)
        update_count = self.settings.epochs * math.ceil(segment_size / self._minibatch_size)
        self.staleness_filter = StalenessFilter(plan, update_count)

    def update(self, batch: RolloutBatch[Tensor]) -> UpdateResult:
        """Learn from the segment `batch`, unless it is too stale."""
        staleness = self.update_count - int(cast(Tensor, batch.weights_version)[0])
        return self.staleness_filter.train_if_recent(staleness, partial(super().update, batch))

    @torch.no_grad()
    def prepare_batch(self, rollout: RolloutBatch[Tensor]) -> PolicyGradientBatch:
        """Estimate the current policy's advantages with V-trace. Ratios then start at 1."""
        env_count, length = rollout.valid.shape
        parameters, values = self.network(flatten_sequences(self.network, rollout.observation))
        parameters = parameters.unflatten(0, (env_count, -1))[:, :length].flatten(0, 1)
        log_prob, _ = self.network.distribution.compute_log_prob_and_entropy(
            parameters, rollout.action.flatten(0, 1)
        )
        log_prob = log_prob.view(env_count, length)
        return build_training_batch(
            self.network,
            rollout._replace(log_prob=log_prob, value=values.view(env_count, -1)),
            self.settings.gamma,
            self.settings.gae_lambda,
            ratios=(log_prob - rollout.log_prob).exp(),
        )

    def train_on_batch(self, batch: PolicyGradientBatch) -> UpdateResult:
        """Run `algorithm.epochs` epochs."""
        for _ in range(self.settings.epochs):
            result = self.run_epoch(batch, self._minibatch_size)
        return result

    def compute_step(self, batch: PolicyGradientBatch) -> UpdateResult:
        """Take one gradient step on the actor-critic loss, clipped if `algorithm.clip` is set."""
        surrogate: Callable[[Tensor, Tensor], Tensor] = compute_surrogate
        if self.settings.clip:
            surrogate = partial(compute_clipped_surrogate, clip_range=self.settings.clip)
        loss, metrics = compute_actor_critic_loss(self.network, batch, self.settings, surrogate)
        return UpdateResult(metrics | {"grad_norm": self.main_group.minimize_loss(loss)})


IMPALA = Algorithm(
    ActorCritic, StochasticPolicy, ImpalaUpdater, adder=VersionedRolloutAdder, static_step=True
)
