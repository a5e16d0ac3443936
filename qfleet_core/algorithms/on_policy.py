"""The base of the updaters that learn from rollouts: REINFORCE, A2C, PPO and IMPALA."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from qfleet_core.algorithm_settings import OnPolicySettings
from qfleet_core.algorithms.base import GradientUpdater, UpdateResult
from qfleet_core.algorithms.policy_gradient import PolicyGradientBatch, update_value_normalizer
from qfleet_core.data.batches import RolloutBatch
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.utils.trees import split_tree


class OnPolicyUpdater(GradientUpdater):
    """Learns from one rollout at a time, and uses it once."""

    network: ActorCritic
    settings: OnPolicySettings

    @property
    def rollout_size(self) -> int:
        """The number of steps in a rollout, including invalid ones."""
        return self.plan.env_count * self.plan.segment_length

    @abstractmethod
    def prepare_batch(self, rollout: RolloutBatch[Tensor]) -> PolicyGradientBatch:
        """Compute the advantages and value targets of `rollout`."""

    @abstractmethod
    def train_on_batch(self, batch: PolicyGradientBatch) -> UpdateResult:
        """Take all gradient steps of one iteration. Return the result of the last."""

    def update(self, batch: RolloutBatch[Tensor]) -> UpdateResult:
        """Run one iteration on the rollout `batch`."""
        if not batch.valid.any():
            self.update_count += 1  # Actors wait for a new version, even of unchanged weights.
            return UpdateResult({})
        if self.is_untrained:  # Its outputs are still 0, so this does not change the policy.
            self.fit_backgrounds(batch.observation)
        self.network.eval()  # As in the actors. Dropout would move the first ratio away from 1.
        training_batch = self.prepare_batch(batch)
        value_targets = training_batch.valid_value_targets
        update_value_normalizer(self.network, value_targets, self.is_untrained)
        result = self.train_on_batch(training_batch)
        if "value_loss" in result.metrics:
            variance = (value_targets / self.network.value_head.scale).var(correction=0)
            error_fraction = result.metrics["value_loss"].mean() / (variance + 1e-8)
            result.metrics["explained_variance"] = 1 - error_fraction
        return result

    def run_epoch(self, batch: PolicyGradientBatch, minibatch_size: int) -> UpdateResult:
        """Shuffle `batch`, and take a step on each minibatch. Return the result of the last.

        A static step needs fixed shapes, so the last minibatch is filled from the start of the
        shuffle. Every learner has the same batch and shuffle, and takes its part of each minibatch.
        """
        if batch.valid is not None:  # Its rows are sequences.
            minibatch_size = math.ceil(minibatch_size / batch.valid.shape[1])
        world_size = self.learner_group.world_size
        size_per_learner = math.ceil(minibatch_size / world_size)
        minibatch_size = size_per_learner * world_size
        row_count = len(batch.action)
        padded_count = math.ceil(row_count / minibatch_size) * minibatch_size
        order = torch.randperm(row_count, generator=self.generator)
        order = order[torch.arange(padded_count) % row_count]
        indices = order.view(-1, world_size, size_per_learner)[:, self.learner_group.rank]
        indices = indices.flatten().to(batch.action.device)
        minibatches = split_tree(
            lambda tensor: tensor.index_select(0, indices).split(size_per_learner), batch
        )
        for minibatch in minibatches:
            result = self.take_step(minibatch)
        return result
