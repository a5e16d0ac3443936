"""How a learner uses demonstrations: in every replay batch, or for behavior cloning."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.algorithms.base import GradientUpdater, Updater
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.data.demonstrations import Demonstrations
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.returns import compute_n_step_returns
from qfleet_core.utils.trees import map_leaves, merge_trees

CLONING_BATCH_SIZE = 256
# Cloning takes this many steps after each of the first rollouts.
CLONING_UPDATE_COUNT = 100
# With it, an action that no demonstration takes keeps some probability.
CLONING_ENTROPY_WEIGHT = 0.3


class DemonstrationSampler:
    """Draws demonstrated steps uniformly, with the generator of `updater`, onto its device."""

    def __init__(self, demonstrations: Demonstrations, updater: Updater) -> None:
        self._demonstrations = demonstrations
        self._updater = updater
        self._stack_size = updater.plan.spec.stack_size
        (self._valid_rows,) = demonstrations.valid.nonzero()

    def sample_rows(self, count: int) -> np.ndarray:
        """Return `count` rows, which differ between data-parallel learners."""
        group = self._updater.learner_group
        shape = (group.world_size, count)
        indices = torch.randint(len(self._valid_rows), shape, generator=self._updater.generator)
        return self._valid_rows[indices[group.rank].numpy()]

    def _upload(self, arrays: Any) -> Any:
        device = self._updater.weights.vector.device
        return map_leaves(lambda array: torch.from_numpy(array).to(device), arrays)


class ReplayMixer(DemonstrationSampler):
    """Appends demonstrated transitions to replay's batches (as in RLPD, arXiv:2302.02948)."""

    def __init__(self, demonstrations: Demonstrations, updater: Updater) -> None:
        super().__init__(demonstrations, updater)
        config = updater.plan.config
        n_step = config.get_value("algorithm.n_step")
        fields = (demonstrations.reward, demonstrations.terminated, demonstrations.done)
        reward, terminated, done = (np.pad(field, (0, n_step))[:, None] for field in fields)
        returns = compute_n_step_returns(reward, terminated, done, n_step, config.algorithm.gamma)
        self._returns = map_leaves(np.ravel, returns)
        self._count = config.demonstration_batch_size

    def extend_batch(self, batch: TransitionBatch[Tensor]) -> TransitionBatch[Tensor]:
        """Return `batch`, followed by demonstrated transitions with its mean weight."""
        rows = self.sample_rows(self._count)
        get_observations = self._demonstrations.get_observations
        next_rows = rows + self._returns.bootstrap_offset[rows]
        transitions: TransitionBatch = TransitionBatch(
            observation=get_observations(rows, self._stack_size),
            action=self._demonstrations.action[rows],
            reward=self._returns.reward[rows],
            discount=self._returns.discount[rows],
            next_observation=get_observations(next_rows, self._stack_size),
            weight=None,
        )
        weight = batch.weight.mean().expand(self._count)
        return merge_trees(torch.cat, [batch, self._upload(transitions)._replace(weight=weight)])


class BehaviorCloner(DemonstrationSampler):
    """Trains a policy gradient's policy to take the demonstrated actions."""

    def train_policy(self) -> Tensor:
        """Take `CLONING_UPDATE_COUNT` steps, and return the last mean negative log-likelihood."""
        updater = cast(GradientUpdater, self._updater)
        network = cast(ActorCritic, updater.network)
        has_only_choices = updater.plan.spec.action.kind == "discrete"
        # A differential entropy would widen the Gaussian without limit.
        entropy_weight = CLONING_ENTROPY_WEIGHT if has_only_choices else 0
        for _ in range(CLONING_UPDATE_COUNT):
            rows = self.sample_rows(CLONING_BATCH_SIZE)
            stacks = self._demonstrations.get_observations(rows, self._stack_size)
            observation, action = self._upload((stacks, self._demonstrations.action[rows]))
            parameters = network.compute_distribution_parameters(observation)
            log_prob, entropy = network.distribution.compute_log_prob_and_entropy(
                parameters, action
            )
            updater.main_group.minimize_loss(-(log_prob + entropy_weight * entropy).mean())
        return -log_prob.detach().mean()
