"""A2C and REINFORCE, which take one gradient step on each rollout.

- A2C is the synchronous form of A3C: Mnih et al., 2016, arXiv:1602.01783
- REINFORCE: Williams, 1992, doi:10.1007/BF00992696
"""

from torch import Tensor

from qfleet_core.algorithm_settings import A2CSettings, ReinforceSettings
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


class FullBatchUpdater(OnPolicyUpdater):
    """Takes one step on the whole rollout, with the unclipped policy gradient."""

    def train_on_batch(self, batch: PolicyGradientBatch) -> UpdateResult:
        """Run one epoch that has a single minibatch."""
        return self.run_epoch(batch, self.rollout_size)

    def compute_step(self, batch: PolicyGradientBatch) -> UpdateResult:
        """Take one gradient step on the actor-critic loss."""
        loss, metrics = compute_actor_critic_loss(self.network, batch, self.settings)
        return UpdateResult(metrics | {"grad_norm": self.main_group.minimize_loss(loss)})


class A2CUpdater(FullBatchUpdater):
    """Advantage actor-critic."""

    settings: A2CSettings

    def prepare_batch(self, rollout: RolloutBatch[Tensor]) -> PolicyGradientBatch:
        """Estimate advantages with GAE."""
        settings = self.settings
        return build_training_batch(self.network, rollout, settings.gamma, settings.gae_lambda)


class ReinforceUpdater(FullBatchUpdater):
    """REINFORCE. The value function completes a return that a rollout or a time limit truncates."""

    settings: ReinforceSettings

    def prepare_batch(self, rollout: RolloutBatch[Tensor]) -> PolicyGradientBatch:
        """Use Monte Carlo returns, minus the state value if `algorithm.baseline` is set."""
        return build_training_batch(
            self.network,
            rollout,
            self.settings.gamma,
            gae_lambda=1.0,
            subtract_baseline=self.settings.baseline,
        )


A2C = Algorithm(ActorCritic, StochasticPolicy, A2CUpdater, static_step=True)
REINFORCE = Algorithm(ActorCritic, StochasticPolicy, ReinforceUpdater, static_step=True)
