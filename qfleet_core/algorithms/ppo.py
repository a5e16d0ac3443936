"""Proximal policy optimization (Schulman et al., 2017, arXiv:1707.06347)."""

from functools import partial

from torch import Tensor

from qfleet_core.algorithm_settings import PPOSettings
from qfleet_core.algorithms.base import Algorithm, UpdateResult
from qfleet_core.algorithms.on_policy import OnPolicyUpdater
from qfleet_core.algorithms.policy_gradient import (
    PolicyGradientBatch,
    StochasticPolicy,
    build_training_batch,
    compute_actor_critic_loss,
)
from qfleet_core.data.batches import RolloutBatch
from qfleet_core.networks.actor_critic import ActorCritic


def compute_clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """Return PPO's objective for probability ratios and advantages of shape [batch]."""
    return (ratio * advantage).minimum(ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


class PPOUpdater(OnPolicyUpdater):
    """Runs several epochs of minibatch steps on each rollout, with the clipped objective."""

    settings: PPOSettings

    def prepare_batch(self, rollout: RolloutBatch[Tensor]) -> PolicyGradientBatch:
        """Estimate advantages with GAE."""
        settings = self.settings
        return build_training_batch(self.network, rollout, settings.gamma, settings.gae_lambda)

    def train_on_batch(self, batch: PolicyGradientBatch) -> UpdateResult:
        """Run `algorithm.epochs` epochs, or fewer if the KL exceeds `algorithm.kl_stop`."""
        minibatch_size = min(self.settings.batch_size, self.rollout_size)
        target_kl = self.settings.kl_stop
        for _ in range(self.settings.epochs):
            result = self.run_epoch(batch, minibatch_size)
            if target_kl and self._compute_mean_kl(result) > target_kl:
                break
        return result

    def compute_step(self, batch: PolicyGradientBatch) -> UpdateResult:
        """Take one gradient step on the clipped loss."""
        surrogate = partial(compute_clipped_surrogate, clip_range=self.settings.clip)
        loss, metrics = compute_actor_critic_loss(self.network, batch, self.settings, surrogate)
        return UpdateResult(metrics | {"grad_norm": self.main_group.minimize_loss(loss)})

    def _compute_mean_kl(self, result: UpdateResult) -> float:
        """Return the last minibatch's KL over all learners, so that they stop together."""
        return float(self.learner_group.all_reduce_mean(result.metrics["kl"].mean()))


PPO = Algorithm(ActorCritic, StochasticPolicy, PPOUpdater, static_step=True)
