"""What the Q-learning algorithms share: n-step segments for replay, and the TD update."""

import copy
from abc import abstractmethod
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithm_settings import OffPolicySettings, TemporalDifferenceSettings
from qfleet_core.algorithms.base import Adder, GradientUpdater, UpdateResult
from qfleet_core.algorithms.final_frames import bootstrap_final_frames
from qfleet_core.algorithms.sequence_replay import (
    build_sequence_segment,
    compute_sequence_priorities,
    unroll_transitions,
)
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.data.compression import choose_frames_per_block, compress_frames
from qfleet_core.data.messages import Segment
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.continuous_q import ContinuousQNetwork
from qfleet_core.networks.q_network import QNetwork
from qfleet_core.optim.flat_weights import FlatWeights
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.returns import NStepReturns, compute_n_step_returns
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.trees import map_leaves

# Added to every priority, as a fraction of the value head's scale. Without it, a transition whose
# TD error was once 0 would never be sampled again.
PRIORITY_OFFSET = 0.01
# The value head follows the targets once in this many updates, with this step size.
VALUE_STATISTICS_PERIOD = 16
VALUE_STATISTICS_RATE = 0.05


class ActionValues(NamedTuple):
    """The actor's Q-values along a trajectory, each of shape [time, envs].

    Attributes:
        taken: The value of the action that was taken.
        best: The value of the greedy action.
        exploratory: True where an n-step return must end before the action. None: nowhere.
    """

    taken: np.ndarray
    best: np.ndarray
    exploratory: np.ndarray | None = None


class NStepAdder(Adder):
    """Builds n-step transitions or, for a recurrent network, sequences of them.

    As in Ape-X, the actor's TD errors are their first priorities.
    """

    def __init__(self, network: Network, plan: RunPlan) -> None:
        super().__init__(network, plan)
        self._settings = cast(OffPolicySettings, plan.config.algorithm)
        self.lookahead = plan.config.replay_lookahead

    def get_action_values(self, trajectory: Trajectory) -> ActionValues | None:
        """Extract the Q-values from the policy's extras. None gives the highest priority so far."""
        return None

    def build_experience(self, trajectory: Trajectory, weights_version: int) -> Segment:
        """Return the segment's transitions or sequences."""
        values = self.get_action_values(trajectory)
        if self.plan.spec.state_size:
            return self._build_sequences(trajectory, values, weights_version)
        returns = compute_n_step_returns(
            trajectory.reward,
            trajectory.terminated,
            trajectory.done,
            self._settings.n_step,
            self._settings.gamma,
            values and values.exploratory,
        )
        priorities = self._compute_priorities(returns, values, weights_version)
        return self._build_transitions(trajectory, returns, priorities)

    def _compute_priorities(
        self, returns: NStepReturns, values: ActionValues | None, weights_version: int
    ) -> np.ndarray | None:
        """Return each step's priority [time, envs], unless the TD errors would be meaningless."""
        if not values or self.plan.is_untrained(weights_version):
            return None
        length = len(returns.reward)
        next_times = np.arange(length)[:, None] + returns.bootstrap_offset
        next_values = np.take_along_axis(values.best, next_times, axis=0)
        td_errors = returns.reward + returns.discount * next_values - values.taken[:length]
        return np.abs(td_errors) + PRIORITY_OFFSET * float(self.network.value_head.scale)

    def _build_sequences(
        self, trajectory: Trajectory, values: ActionValues | None, weights_version: int
    ) -> Segment:
        """Return a sequence for each environment. Its n-step returns end where it ends."""
        length = trajectory.length
        n_step = self._settings.n_step
        gamma = self._settings.gamma
        # The actor has no Q-values for the last observation, so its last ones stand in for them.
        reward, terminated, done, values = map_leaves(
            lambda array: np.pad(array[-length:], ((0, n_step), (0, 0)), "edge"),
            (*bootstrap_final_frames(self.network, trajectory, gamma), trajectory.done, values),
        )
        done[length - 1] = True
        exploratory = values and values.exploratory
        returns = compute_n_step_returns(reward, terminated, done, n_step, gamma, exploratory)
        priorities = self._compute_priorities(returns, values, weights_version)
        return build_sequence_segment(trajectory, returns, priorities, self.plan.spec)

    def _build_transitions(
        self, trajectory: Trajectory, returns: NStepReturns, priorities: np.ndarray | None
    ) -> Segment:
        """Return the valid transitions, ordered by environment and then by time."""
        envs, times = np.nonzero(trajectory.valid[: trajectory.length].T)
        spec = self.plan.spec
        max_history_length = trajectory.stack_size - 1
        frames_per_env = max_history_length + len(trajectory.reward)
        frames = {
            name: array[:frames_per_env].swapaxes(0, 1).copy().reshape(-1, *array.shape[2:])
            for name, array in trajectory.frames.items()
        }
        frame_indices = envs * frames_per_env + max_history_length + times
        if trajectory.has_final_frame is not None:
            # Each final frame goes right after its episode's last one, where offsets expect it.
            final_envs, final_times = np.nonzero(trajectory.has_final_frame.T)
            positions = final_envs * frames_per_env + max_history_length + final_times + 1
            for name, final_frames in trajectory.final_frames.items():
                inserted = final_frames[final_times, final_envs]
                frames[name] = np.insert(frames[name], positions, inserted, axis=0)
            frame_indices += np.searchsorted(positions, frame_indices, side="right")
        compressed_frames = {
            name: compress_frames(
                frames.pop(name), choose_frames_per_block(spec.inputs[name], spec.stack_size)
            )
            for name in spec.compressed_inputs
        }
        return Segment(
            frames=frames,
            compressed_frames=compressed_frames,
            frame_indices=frame_indices,
            history_length=trajectory.history_length[times, envs],
            bootstrap_offset=returns.bootstrap_offset[times, envs],
            action=trajectory.action[times, envs],
            reward=returns.reward[times, envs],
            discount=returns.discount[times, envs],
            priorities=None if priorities is None else priorities[times, envs],
        )


class TemporalDifferenceUpdater(GradientUpdater):
    """Moves the prediction for an action towards `reward + discount * following(next state)`.

    Attributes:
        target: The target network. With `algorithm.target=none`, it is the online network.
        returns: The online network's value head. `returns.scale` is the spread of the Q-values.
    """

    network: QNetwork | ContinuousQNetwork
    settings: TemporalDifferenceSettings

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        super().__init__(network, plan, learner_group, executor)
        self.returns = network.value_head
        self.target = self.network
        self._target_weights = self.weights
        if self.settings.target != "none":
            self.target = copy.deepcopy(self.network).eval()
            self._target_weights = FlatWeights(self.target)
            if plan.spec.state_size:
                self.target.encoder.features_key = "target_features"
        self._execute_rescaling = executor.wrap_function(self._rescale_value_heads)

    @abstractmethod
    def compute_prediction(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return the online network's prediction for `action`, [batch, returns.output_size]."""

    @abstractmethod
    def following(self, observation: Tensors) -> Tensor:
        """Return the value to bootstrap from, [batch, returns.output_size].

        This is the next-state value of the TD target, such as max Q. It runs without gradients.

        Args:
            observation: The next observations.
        """

    def compute_step(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        """Take one gradient step on the transitions or sequences of `batch`."""
        if not self.plan.spec.state_size:
            return self._train_on_transitions(batch)
        transitions, valid = unroll_transitions(batch, self.network.encoder, self.target.encoder)
        result = self._train_on_transitions(transitions)
        step_priorities = cast(Tensor, result.priorities).view(valid.shape)
        return result._replace(priorities=compute_sequence_priorities(step_priorities, valid))

    def _train_on_transitions(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        with torch.no_grad():
            next_prediction = self.following(batch.next_observation)
        prediction = self.compute_prediction(batch.observation, batch.action)
        return self.minimize_td_loss(prediction, next_prediction, batch)

    def minimize_td_loss(
        self, prediction: Tensor, next_prediction: Tensor, batch: TransitionBatch[Tensor]
    ) -> UpdateResult:
        """Take one gradient step on the importance-weighted TD loss.

        Args:
            prediction: From `compute_prediction`, [batch, returns.output_size]. An ensemble's has
                a first axis for its members, over which the priorities are averaged.
            next_prediction: From `following`, of the same shape.
            batch: Supplies the rewards, discounts and weights.
        """
        if prediction.dim() == 3:
            member_count = len(prediction)
            repeated = batch._replace(
                reward=torch.cat([batch.reward] * member_count),
                discount=torch.cat([batch.discount] * member_count),
                weight=torch.cat([batch.weight] * member_count),
            )
            result = self.minimize_td_loss(
                prediction.flatten(0, 1), next_prediction.flatten(0, 1), repeated
            )
            member_priorities = cast(Tensor, result.priorities).view(member_count, -1)
            return result._replace(priorities=member_priorities.mean(0))
        head = self.returns
        value_loss = head.compute_loss(prediction, next_prediction, batch.reward, batch.discount)
        loss = (value_loss.losses * batch.weight).mean()
        grad_norm = self.main_group.minimize_loss(loss)
        with torch.no_grad():
            q_value = head.compute_mean(prediction.detach())
            target = torch.addcmul(batch.reward, batch.discount, head.compute_mean(next_prediction))
            priorities = (target - q_value).abs().add(head.scale, alpha=PRIORITY_OFFSET)
            if self.settings.target == "polyak":
                self._target_weights.vector.lerp_(self.weights.vector, self.settings.tau)
        metrics = {"loss": loss.detach(), "q": q_value, "grad_norm": grad_norm}
        return UpdateResult(metrics | value_loss.metrics, priorities, value_loss.target_statistics)

    def update(self, batch: TransitionBatch[Tensor]) -> UpdateResult:
        """Take one step, then rescale the value heads and copy the target network when due."""
        if self.is_untrained:
            self.fit_backgrounds(batch.observation)
            self.returns.initialize_scale(self.learner_group.all_gather(batch.reward))
        if self.is_first_update:
            self.copy_to_target()
        result = self.take_step(batch)
        self._run_periodic_tasks(1, result)
        return result

    def can_fuse_updates(self, count: int) -> bool:
        """Return True unless the target network is copied before the last of the updates."""
        period = self.settings.target_period
        is_copy_due = (
            self.settings.target == "periodic" and period - self.update_count % period < count
        )
        # A custom updater may override `update`.
        return not (is_copy_due or self.is_first_update or ":" in self.settings.name)

    def finish_fused_updates(self, count: int, last_result: UpdateResult) -> None:
        """Count the updates, and run the periodic tasks that became due."""
        super().finish_fused_updates(count, last_result)
        self._run_periodic_tasks(count, last_result)

    def copy_to_target(self) -> None:
        """Overwrite the target network with the online network."""
        self._target_weights.vector.copy_(self.weights.vector)

    def get_state_tensors(self) -> Tensors:
        """Add the target network to the checkpoint."""
        tensors = super().get_state_tensors()
        if self.target is not self.network:
            tensors["target"] = self._target_weights.vector
        return tensors

    def _run_periodic_tasks(self, step_count: int, result: UpdateResult) -> None:
        if self.update_count % VALUE_STATISTICS_PERIOD < step_count and result.target_statistics:
            statistics = map_leaves(self.learner_group.all_gather, result.target_statistics)
            self._execute_rescaling(statistics)
        is_copy_due = self.update_count % self.settings.target_period == 0
        if self.settings.target == "periodic" and is_copy_due:
            self.copy_to_target()

    def _rescale_value_heads(self, target_statistics: Tensors) -> None:
        networks = [self.network] if self.target is self.network else [self.network, self.target]
        layers = [network.get_output_layer() for network in networks]
        self.returns.update_statistics(target_statistics, layers, VALUE_STATISTICS_RATE)
