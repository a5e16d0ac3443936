"""Soft actor-critic with an automatic temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithm_settings import SACSettings
from qfleet_core.algorithms.base import Algorithm, Policy, PolicyOutput, UpdateResult
from qfleet_core.algorithms.off_policy import NStepAdder, TemporalDifferenceUpdater
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.soft_actor_critic import (
    PolicySample,
    SoftActorCritic,
)
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.optim.optimizers import create_optimizer
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.serialization import Arrays

# Temperatures are in units of the rewards' root mean square. Until a reward is seen, the policy's
# entropy exceeds its target, and the temperature would fall without limit.
INITIAL_TEMPERATURE = 0.05
MIN_TEMPERATURE = 1e-4
REWARD_STATISTICS_RATE = 0.01
# The choices of a hybrid action keep this fraction of their highest possible entropy. They have no
# reparameterized gradient, so the policy compares this many samples for each observation.
CHOICE_ENTROPY_FRACTION = 0.5
HYBRID_SAMPLE_COUNT = 4


class SACPolicy(Policy):
    """Samples from the squashed Gaussian."""

    network: SoftActorCritic
    default_adder = NStepAdder

    def __init__(
        self, network: Network, plan: RunPlan, actor_index: int, executor: Executor
    ) -> None:
        super().__init__(network, plan, actor_index, executor)
        self._execute_inference = executor.wrap_function(network.sample_action)

    def act(self, observation: Tensors, state: Arrays) -> PolicyOutput:
        """Sample an action for each environment."""
        shape = (self.plan.config.actors.envs, self.plan.spec.action.size)
        noise = torch.from_numpy(self.rng.standard_normal(shape, np.float32))
        return PolicyOutput(self._execute_inference(observation, noise).numpy(), {}, state)


class SACUpdater(TemporalDifferenceUpdater):
    """Trains the critics in every update, and the policy once in `algorithm.policy_period`."""

    network: SoftActorCritic  # type: ignore[assignment]
    target: SoftActorCritic  # type: ignore[assignment]
    settings: SACSettings

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        super().__init__(network, plan, learner_group, executor)
        new_tensor = self.weights.vector.new_tensor
        self._log_temperature = nn.Parameter(new_tensor([math.log(INITIAL_TEMPERATURE)] * 2))
        self._mean_squared_reward = new_tensor(0.0)
        batch_size = self.settings.batch_size // learner_group.world_size
        if plan.demonstrations:
            batch_size += plan.config.demonstration_batch_size
        self._sample_count = HYBRID_SAMPLE_COUNT if plan.spec.action.choice_counts else 1
        # The first row is for the next action, and the others are for the policy's update.
        noise_shape = (1 + self._sample_count, batch_size, plan.spec.action.size)
        self._noise = self.weights.vector.new_zeros(noise_shape)
        optimizer_factory = partial(create_optimizer, self.settings)
        self._policy_group = self.add_parameter_group(
            "policy",
            self.network.policy,
            optimizer_factory,
            needed_by_actors=True,
            max_grad_norm=self.settings.max_grad_norm,
        )
        self._temperature_group = self.add_parameter_group(
            "temperature",
            nn.ParameterList([self._log_temperature]),
            optimizer_factory,
            needed_by_actors=False,
        )
        self._execute_policy_step = executor.wrap_function(self._train_policy)
        self._policy_metrics: Tensors = {}

    @property
    def temperature(self) -> Tensor:
        """The weights of the continuous elements' and of the choices' entropy, in reward units."""
        return self._log_temperature.detach().exp() * self._mean_squared_reward.sqrt()

    def get_main_module(self) -> nn.Module:
        """Return the encoder and the critics."""
        return nn.ModuleList([self.network.encoder, self.network.critics])

    def take_step(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        """Draw the noise of the sampled actions, train the critics and, when due, the policy."""
        noise = torch.randn(self._noise.shape, generator=self.generator)
        self._noise.copy_(noise, non_blocking=True)
        if self.is_first_update:
            self._update_reward_statistics(batch.reward, rate=1.0)
        result = super().take_step(batch)
        if self.update_count % self.settings.policy_period == 0:
            self._policy_metrics = self._execute_policy_step(batch.observation, batch.reward)
        return result._replace(metrics=result.metrics | self._policy_metrics)

    def can_fuse_updates(self, count: int) -> bool:
        """Return False, because the host draws each step's noise."""
        return False

    def compute_prediction(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return each critic's prediction for `action`, [critics, batch, output size]."""
        return self.network.predict_returns(self.network.encoder(observation), action)

    def following(self, observation: Tensors) -> Tensor:
        """Return the target critics' prediction for `observation["action"]`, without entropy."""
        features = self.target.encoder(observation)
        return self._combine_critics(self.target.predict_returns(features, observation["action"]))

    def compute_step(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        """Move both critics towards the soft value of a sampled next action."""
        with torch.no_grad():
            sample = self.network.sample_policy(batch.next_observation, self._noise[0])
            next_prediction = self.following(batch.next_observation | {"action": sample.action})
            soft_reward = batch.reward + batch.discount * self._compute_entropy_bonus(sample)
        predictions = self.compute_prediction(batch.observation, batch.action)
        return self.minimize_td_loss(
            predictions, next_prediction.expand_as(predictions), batch._replace(reward=soft_reward)
        )

    def get_state_tensors(self) -> Tensors:
        """Add the scale of the temperature to the checkpoint."""
        return super().get_state_tensors() | {"mean_squared_reward": self._mean_squared_reward}

    def _combine_critics(self, predictions: Tensor) -> Tensor:
        """Return the lower critic's prediction with `algorithm.cautious`, or else their mean."""
        if not self.settings.cautious:
            return predictions.mean(0)
        first_mean, second_mean = self.returns.compute_mean(predictions)
        return predictions[0].where((first_mean < second_mean)[:, None], predictions[1])

    def _train_policy(self, observation: Tensors, reward: Tensor) -> Tensors:
        with torch.no_grad():
            self._update_reward_statistics(reward, REWARD_STATISTICS_RATE)
            features = self.network.encoder(observation)
        count = self._sample_count
        policy = self.network.policy
        parameters = torch.cat([policy(features, observation)] * count)
        sample = policy.transform_noise(parameters, self._noise[1:].flatten(0, 1))
        predictions = self.network.predict_returns(torch.cat([features] * count), sample.action)
        value = self.returns.compute_mean(self._combine_critics(predictions))
        objective = value + self._compute_entropy_bonus(sample)
        if count > 1:  # REINFORCE for the choices, with the other samples' mean as the baseline.
            soft_values = objective.detach().view(count, -1)
            advantage = (soft_values - soft_values.mean(0)).flatten() * (count / (count - 1))
            objective = objective + advantage * sample.choice_log_prob
        self._policy_group.minimize_loss(-objective.mean() / self.returns.scale)
        entropies = -torch.stack([sample.log_prob, sample.choice_log_prob]).detach().mean(1)
        self._update_temperature(entropies, observation)
        return {"entropy": entropies.sum(), "temperature": self.temperature[0]}

    def _compute_entropy_bonus(self, sample: PolicySample) -> Tensor:
        temperature, choice_temperature = self.temperature
        return -temperature * sample.log_prob - choice_temperature * sample.choice_log_prob.detach()

    def _update_temperature(self, entropies: Tensor, observation: Tensors) -> None:
        action_spec = self.plan.spec.action
        max_choice_entropy: Tensor | float = action_spec.max_entropy
        if "mask" in observation:
            max_choice_entropy = observation["mask"][:, -1].sum(2).log().sum(1).mean()
        errors = [
            entropies[0] - self.settings.target_entropy * action_spec.continuous_size,
            entropies[1] - CHOICE_ENTROPY_FRACTION * max_choice_entropy,
        ]
        self._temperature_group.apply_gradient(torch.stack(errors))
        self._log_temperature.data.clamp_(min=math.log(MIN_TEMPERATURE))

    def _update_reward_statistics(self, reward: Tensor, rate: float) -> None:
        mean_square = self.learner_group.all_reduce_mean(reward.square().mean())
        self._mean_squared_reward.lerp_(mean_square, rate)


SAC = Algorithm(SoftActorCritic, SACPolicy, SACUpdater, static_step=True)
