"""Q-learning for continuous actions: `naf`, `q-sampling` and `q-ascent`.

- NAF: Gu et al., 2016, arXiv:1603.00748
- Q-learning with the cross-entropy method: Kalashnikov et al., 2018, arXiv:1806.10293
- Q-learning with gradient ascent on the action: Ryu et al., 2020, arXiv:1909.12397
"""

import numpy as np
import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithm_settings import ActionSearchSettings
from qfleet_core.algorithms.base import Algorithm, Policy, PolicyOutput
from qfleet_core.algorithms.exploration import GaussianActionNoise
from qfleet_core.algorithms.off_policy import ActionValues, NStepAdder, TemporalDifferenceUpdater
from qfleet_core.data.messages import Stats
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.continuous_q import (
    CEMQNetwork,
    ContinuousQNetwork,
    GradientAscentQNetwork,
    NAFNetwork,
)
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.serialization import Arrays


class ContinuousQAdder(NStepAdder):
    """Builds n-step transitions from the `taken` and `best` extras."""

    def get_action_values(self, trajectory: Trajectory) -> ActionValues:
        """Return the extras. Every action is noisy, so none ends a return."""
        return ActionValues(trajectory.extras["taken"], trajectory.extras["best"])


class ContinuousQPolicy(Policy):
    """Adds Gaussian noise to the action that maximizes Q."""

    network: ContinuousQNetwork
    default_adder = ContinuousQAdder

    def __init__(
        self, network: Network, plan: RunPlan, actor_index: int, executor: Executor
    ) -> None:
        super().__init__(network, plan, actor_index, executor)
        self.exploration = GaussianActionNoise(plan, actor_index)
        self._greedy_action_weight = network.value_head.scale.new_ones(())
        self._execute_inference = executor.wrap_function(self._compute_action)

    def begin_segment(self, progress: float, weights_version: int) -> None:
        """Update the noise."""
        self.exploration.update_schedule(self.plan.is_untrained(weights_version))
        self._greedy_action_weight.fill_(self.exploration.greedy_action_weight)

    def act(self, observation: Tensors, state: Arrays) -> PolicyOutput:
        """Return noisy actions. The extras are the Q-values of the `taken` and `best` actions."""
        noise = torch.from_numpy(self.exploration.sample_noise(self.rng))
        action, taken_value, best_value = self._execute_inference(observation, noise)
        extras = {"taken": taken_value.numpy(), "best": best_value.numpy()}
        return PolicyOutput(action.numpy(), extras, state)

    def get_exploration_levels(self) -> np.ndarray:
        """Return each environment's noise standard deviation."""
        return self.exploration.stds

    def get_stats(self) -> Stats:
        """Return the mean noise standard deviation."""
        return {"noise": float(self.exploration.stds.mean())}

    def _compute_action(self, observation: Tensors, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.network.compute_features(observation)
        greedy_action, best_value = self.network.maximize_q(features)
        action = noise.addcmul(greedy_action, self._greedy_action_weight).clamp(-1, 1)
        return action, self.network.compute_q(features, action)[:, 0], best_value[:, 0]


class ContinuousQUpdater(TemporalDifferenceUpdater):
    """Bootstraps from the target network's maximum Q-value."""

    network: ContinuousQNetwork
    target: ContinuousQNetwork

    def compute_prediction(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return the online Q-value of `action`."""
        return self.network.compute_q(self.network.compute_features(observation), action)

    def following(self, observation: Tensors) -> Tensor:
        """Return the target network's maximum Q-value."""
        return self.target.maximize_q(self.target.compute_features(observation))[1]


class ActionSearchUpdater(ContinuousQUpdater):
    """Adds double Q-learning, because a search over actions exploits errors in Q."""

    settings: ActionSearchSettings

    def following(self, observation: Tensors) -> Tensor:
        """With `algorithm.double`, evaluate the online network's action with the target network."""
        if not self.settings.double:
            return super().following(observation)
        features = self.target.compute_features(observation)
        return self.target.compute_q(features, self.network.select_greedy_action(observation))


NAF = Algorithm(NAFNetwork, ContinuousQPolicy, ContinuousQUpdater, static_step=True)
Q_SAMPLING = Algorithm(CEMQNetwork, ContinuousQPolicy, ActionSearchUpdater, static_step=True)
Q_ASCENT = Algorithm(
    GradientAscentQNetwork, ContinuousQPolicy, ActionSearchUpdater, static_step=True
)
