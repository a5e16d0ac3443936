"""Deep Q-learning for discrete actions. The DQN family are all settings of these classes.

- DQN: Mnih et al., 2015, doi:10.1038/nature14236
- Double DQN: van Hasselt et al., 2016, arXiv:1509.06461
- Clipped double Q-learning: Fujimoto et al., 2018, arXiv:1802.09477
- Rainbow: Hessel et al., 2018, arXiv:1710.02298
- Ape-X: Horgan et al., 2018, arXiv:1803.00933
- R2D2: Kapturowski et al., 2019, openreview.net/forum?id=r1lyTjAqYX
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithm_settings import QSettings
from qfleet_core.algorithms.base import Algorithm, Policy, PolicyOutput, UpdateResult
from qfleet_core.algorithms.exploration import create_exploration_strategy
from qfleet_core.algorithms.off_policy import ActionValues, NStepAdder, TemporalDifferenceUpdater
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.data.messages import Stats
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import Tensors, convert_to_tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.layers import scale_factorized_noise
from qfleet_core.networks.q_network import DiscreteQFunction, QNetwork
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.serialization import Arrays


class QAdder(NStepAdder):
    """Builds n-step transitions from the `q` extra, [time, envs, heads, choices]."""

    @property
    def truncates_on_exploration(self) -> bool:
        """Whether an n-step return ends before an exploratory action."""
        return cast(QSettings, self.plan.config.algorithm).cut_returns

    def get_action_values(self, trajectory: Trajectory) -> ActionValues:
        """Return the means over the action's heads."""
        q_values = trajectory.extras["q"]
        taken = np.take_along_axis(q_values, trajectory.action[..., None], axis=3)
        exploratory = None
        if self.truncates_on_exploration:
            # An action that only ties for the best value is as arbitrary as a random one.
            exploratory = ((q_values >= taken).sum(axis=3) > 1).any(axis=2)
        return ActionValues(taken.mean(axis=(2, 3)), q_values.max(axis=3).mean(axis=2), exploratory)


class QPolicy(Policy):
    """Applies an exploration strategy to Q-values.

    With a noisy network, its state is each environment's `noise`.
    """

    network: DiscreteQFunction
    default_adder = QAdder

    def __init__(
        self, network: Network, plan: RunPlan, actor_index: int, executor: Executor
    ) -> None:
        super().__init__(network, plan, actor_index, executor)
        self.exploration = create_exploration_strategy(plan, actor_index, network.value_head)
        self._execute_inference = executor.wrap_function(self._compute_q_values)

    def create_initial_state(self, env_count: int) -> Arrays:
        """Return zero noise, or no state if the network is not noisy."""
        noise_size = self.network.noise_size
        return {"noise": np.zeros((env_count, noise_size), np.float32)} if noise_size else {}

    def reset_state(self, state: Arrays, episode_start: np.ndarray) -> Arrays:
        """Sample new noise where `exploration.resample` requires it."""
        if not state:
            return state
        is_due = episode_start | (self.plan.config.exploration.resample == "step")
        if not is_due.any():
            return state
        shape = (is_due.sum(), self.network.noise_size)
        normal = torch.from_numpy(self.rng.standard_normal(shape, np.float32))
        noise = state["noise"].copy()
        noise[is_due] = scale_factorized_noise(normal).numpy()
        return {"noise": noise}

    def begin_segment(self, progress: float, weights_version: int) -> None:
        """Update the exploration schedule."""
        self.exploration.update_schedule(progress)

    def act(self, observation: Tensors, state: Arrays) -> PolicyOutput:
        """Explore on the noisy Q-values, if any. The `q` extra holds the noise-free ones."""
        q_values, noisy_q_values = self._execute_inference(observation, convert_to_tensors(state))
        q_array = q_values.numpy()
        behavior_q_values = q_array if noisy_q_values is None else noisy_q_values.numpy()
        action = self.exploration.select_action(behavior_q_values, self.rng)
        return PolicyOutput(action, {"q": q_array}, state)

    def get_exploration_levels(self) -> np.ndarray | None:
        """Return each environment's ε."""
        return self.exploration.epsilons

    def get_stats(self) -> Stats:
        """Return the mean ε, if the strategy has one."""
        epsilons = self.exploration.epsilons
        return {} if epsilons is None else {"epsilon": float(epsilons.mean())}

    def _compute_q_values(
        self, observation: Tensors, state: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        noisy_q_values = self.network.q(observation, state["noise"]) if state else None
        return self.network.q(observation), noisy_q_values


class QUpdater(TemporalDifferenceUpdater):
    """The update of the DQN family. Override `following` to change the TD target."""

    network: QNetwork
    target: QNetwork
    settings: QSettings

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        super().__init__(network, plan, learner_group, executor)
        # The rows are for the prediction, and then for the target and online networks' next values.
        row_count = 3 if plan.config.exploration.target_noise else 1
        self._normal_samples = self.weights.vector.new_zeros(row_count, self.network.noise_size)

    def take_step(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        """Draw a noisy network's noise for this step, and take the step."""
        if self.network.noise_size:
            samples = torch.randn(self._normal_samples.shape, generator=self.generator)
            self._normal_samples.copy_(samples, non_blocking=True)
        return super().take_step(batch)

    def can_fuse_updates(self, count: int) -> bool:
        """Return False for a noisy network, whose noise the host draws for each step."""
        return not self.network.noise_size and super().can_fuse_updates(count)

    def compute_prediction(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return the online prediction for `action`, with this step's noise if there is any."""
        return self.network.select_prediction(self.network(observation, self._get_noise(0)), action)

    def following(self, observation: Tensors) -> Tensor:
        """Return the target network's prediction for the greedy next action.

        With `algorithm.double`, the online network selects that action. With `algorithm.cautious`,
        the online network's prediction is used where its mean is lower.
        """
        settings = self.settings
        target_output = self.target(observation, self._get_noise(1))
        online_output = target_output
        if self.target is not self.network and (settings.double or settings.cautious):
            online_output = self.network(observation, self._get_noise(2))
        if settings.double:
            action = self.network.convert_to_q(online_output, observation).argmax(2)
        else:
            action = self.target.convert_to_q(target_output, observation).argmax(2)
        target_prediction = self.target.select_prediction(target_output, action)
        if not settings.cautious:
            return target_prediction
        online_prediction = self.network.select_prediction(online_output, action)
        online_mean = self.returns.compute_mean(online_prediction)
        is_online_lower = online_mean < self.returns.compute_mean(target_prediction)
        return online_prediction.where(is_online_lower[:, None], target_prediction)

    def _get_noise(self, row: int) -> Tensor | None:
        samples = self._normal_samples[row : row + 1]
        return scale_factorized_noise(samples) if samples.numel() else None


Q_LEARNING = Algorithm(QNetwork, QPolicy, QUpdater, static_step=True)
