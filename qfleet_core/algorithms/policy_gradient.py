"""What the policy gradient algorithms share: the policy, rollouts, advantages and the loss."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qfleet_core.acceleration.executors import Executor
from qfleet_core.algorithm_settings import PolicyGradientSettings
from qfleet_core.algorithms.base import Adder, Policy, PolicyOutput
from qfleet_core.algorithms.final_frames import bootstrap_final_frames
from qfleet_core.data.batches import RolloutBatch
from qfleet_core.data.messages import Experience
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.networks.adapters import Tensors, convert_to_tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.continuous_q import ContinuousQNetwork
from qfleet_core.returns import compute_gae
from qfleet_core.run_plan import RunPlan
from qfleet_core.specs import STATE_INPUT
from qfleet_core.utils.serialization import Arrays
from qfleet_core.utils.trees import map_leaves, split_tree

# Values are computed in chunks of at most this size, so that activations stay in the cache.
MAX_CHUNK_OBSERVATIONS = 4096
MAX_CHUNK_BYTES = 4 << 20
VALUE_STATISTICS_RATE = 0.1
MAX_LOG_RATIO = 20


class PolicyGradientBatch(NamedTuple):
    """B valid steps of a rollout, ready for the loss.

    For a recurrent network they are B sequences, and every field has a time axis after the first.

    Attributes:
        observation: Stacks of shape [B, stack_size, ...].
        action: [B, action size].
        log_prob: [B]. The log-probability of the action under the behavior policy.
        advantage: [B], normalized to a root mean square of 1.
        value_target: [B], in reward units.
        valid: For sequences, [B, time]. False for the steps that must not be learned from.
    """

    observation: Tensors
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    valid: Tensor | None = None

    @property
    def valid_value_targets(self) -> Tensor:
        """The value targets of the valid steps, as a vector."""
        return self.value_target if self.valid is None else self.value_target[self.valid]


@torch.no_grad()
def build_rollout(
    network: ActorCritic, trajectory: Trajectory, gamma: float, is_stacked: bool = True
) -> RolloutBatch[np.ndarray]:
    """Copy a `StochasticPolicy`'s trajectory into a rollout, with the environments first.

    Unless `is_stacked`, it has each frame once, and `history_length`.
    """
    log_prob, _ = network.distribution.compute_log_prob_and_entropy(
        torch.from_numpy(trajectory.extras["parameters"]).flatten(0, 1),
        torch.from_numpy(trajectory.action).flatten(0, 1),
    )
    value = None
    if "value" in trajectory.extras:
        last_observation = convert_to_tensors(trajectory.get_observations(trajectory.length))
        last_value = network.compute_value(last_observation).numpy()
        value = np.concatenate([trajectory.extras["value"][:, :, 0], last_value[None]])
    reward, terminated = bootstrap_final_frames(network, trajectory, gamma)
    time_major_rollout = RolloutBatch(
        observation=trajectory.get_observations(slice(None)) if is_stacked else trajectory.frames,
        action=trajectory.action,
        log_prob=log_prob.view(trajectory.valid.shape).numpy(),
        reward=reward,
        valid=trajectory.valid,
        terminated=terminated,
        done=trajectory.done,
        value=value,
        history_length=None if is_stacked else trajectory.history_length,
    )
    return map_leaves(lambda array: array.swapaxes(0, 1).copy(), time_major_rollout)


class RolloutAdder(Adder):
    """Sends each segment to the learner as a `RolloutBatch`."""

    network: ActorCritic

    def build_experience(self, trajectory: Trajectory, weights_version: int) -> Experience:
        """Return the trajectory as a rollout."""
        gamma = self.plan.config.algorithm.gamma
        return build_rollout(self.network, trajectory, gamma, trajectory.stack_size == 1)


class StochasticPolicy(Policy):
    """Samples from the network's action distribution.

    Its extras are the distribution's `parameters` and, if it costs nothing extra, the `value`.
    """

    network: ActorCritic
    default_adder = RolloutAdder

    def __init__(
        self, network: Network, plan: RunPlan, actor_index: int, executor: Executor
    ) -> None:
        super().__init__(network, plan, actor_index, executor)
        self._execute_inference = executor.wrap_function(self._compute_extras)

    def act(self, observation: Tensors, state: Arrays) -> PolicyOutput:
        """Sample an action for each environment."""
        outputs = self._execute_inference(observation)
        extras = {name: tensor.numpy() for name, tensor in outputs.items()}
        action = self.network.distribution.sample_action(extras["parameters"], self.rng)
        return PolicyOutput(action, extras, state)

    def _compute_extras(self, observation: Tensors) -> Tensors:
        if not self.network.shares_hidden_layers:
            return {"parameters": self.network.compute_distribution_parameters(observation)}
        parameters, value = self.network(observation)
        return {"parameters": parameters, "value": value}


@torch.no_grad()
def compute_rollout_values(
    compute_value: Callable[[Tensors], Tensor], observation: Tensors
) -> Tensor:
    """Return the values [envs, time] of `observation`, whose inputs are [envs, time, ...]."""
    observation_bytes = sum(stacks[0, 0].nbytes for stacks in observation.values())
    chunk_size = min(MAX_CHUNK_OBSERVATIONS, 1 + MAX_CHUNK_BYTES // observation_bytes)
    chunks = split_tree(lambda stacks: stacks.flatten(0, 1).split(chunk_size), observation)
    env_count = len(next(iter(observation.values())))
    return torch.cat([compute_value(chunk) for chunk in chunks]).view(env_count, -1)


def compute_advantages(
    rollout: RolloutBatch[Tensor],
    values: Tensor,
    gamma: float,
    gae_lambda: float,
    ratios: Tensor | None = None,
) -> Tensor:
    """Return `compute_gae` [envs, time] on the device of `values` [envs, time + 1]."""
    tensors = (rollout.reward, values, rollout.terminated, rollout.done)
    rewards, host_values, terminated, done = (tensor.cpu().numpy() for tensor in tensors)
    host_ratios = None if ratios is None else ratios.cpu().numpy()
    advantages = compute_gae(rewards, host_values, terminated, done, gamma, gae_lambda, host_ratios)
    return torch.from_numpy(advantages).to(values.device)


def select_valid_steps[Tree](valid: Tensor, tree: Tree) -> Tree:
    """Reduce each [envs, time or more, ...] tensor in `tree` to the steps where `valid` is true."""
    envs, times = valid.nonzero(as_tuple=True)

    def select_steps(tensor: Tensor) -> Tensor:
        # `index_select` copies whole frames, whereas advanced indexing copies single elements.
        return tensor.flatten(0, 1).index_select(0, envs * tensor.shape[1] + times)

    return map_leaves(select_steps, tree)


@torch.no_grad()
def build_training_batch(
    network: ActorCritic,
    rollout: RolloutBatch[Tensor],
    gamma: float,
    gae_lambda: float,
    subtract_baseline: bool = True,
    ratios: Tensor | None = None,
) -> PolicyGradientBatch:
    """Compute advantages and value targets, and keep the valid steps, or else whole sequences.

    Args:
        network: Supplies the values, unless `rollout` has them.
        rollout: The experience.
        gamma: The discount factor.
        gae_lambda: GAE's λ.
        subtract_baseline: If False, the "advantage" is the return itself.
        ratios: [envs, time]. For V-trace, the current policy's probability ratios.
    """
    values = rollout.value
    if values is None:
        values = compute_rollout_values(network.compute_value, rollout.observation)
    advantages = compute_advantages(rollout, values, gamma, gae_lambda, ratios)
    all_steps = PolicyGradientBatch(
        observation=rollout.observation,
        action=rollout.action,
        log_prob=rollout.log_prob,
        advantage=advantages,
        value_target=advantages + values[:, :-1],
    )
    if not network.sequence_length:
        batch = select_valid_steps(rollout.valid, all_steps)
        return batch._replace(advantage=_normalize_advantages(batch, subtract_baseline))
    valid_steps = select_valid_steps(rollout.valid, all_steps._replace(observation={}))
    advantages = torch.zeros_like(advantages)
    advantages[rollout.valid] = _normalize_advantages(valid_steps, subtract_baseline)
    all_steps = all_steps._replace(advantage=advantages, valid=rollout.valid)
    return _split_into_sequences(all_steps, network.sequence_length)


def _normalize_advantages(batch: PolicyGradientBatch, subtract_baseline: bool) -> Tensor:
    if subtract_baseline:
        advantage = batch.advantage - batch.advantage.mean()
    else:
        advantage = batch.value_target
    # Without this term, rounding error would be amplified when all advantages are equal.
    epsilon = 1e-4 * batch.value_target.abs().mean() + 1e-20
    return advantage / (advantage.square().mean().sqrt() + epsilon)


def _split_into_sequences(steps: PolicyGradientBatch, max_length: int) -> PolicyGradientBatch:
    """Divide each environment's `steps` evenly. The last is repeated as padding, and not valid."""
    step_count = steps.action.shape[1]
    sequence_count = math.ceil(step_count / max_length)
    length = math.ceil(step_count / sequence_count)
    times = torch.arange(sequence_count * length, device=steps.action.device)
    padded = map_leaves(lambda x: x.index_select(1, times.clamp(max=step_count - 1)), steps)
    padded = padded._replace(valid=padded.valid & (times < step_count))
    return map_leaves(lambda tensor: tensor.view(-1, length, *tensor.shape[2:]), padded)


def flatten_sequences(network: ActorCritic, observation: Tensors) -> Tensors:
    """Convert inputs [batch, time, ...] to [batch × time, ...], and unroll a recurrent encoder."""
    if network.sequence_length:
        states = observation[STATE_INPUT][:, :, -1]
        continues = (states != 0).any(2)
        features, _ = network.encoder.unroll_sequences(observation, continues, states[:, 0])
        observation = observation | {network.encoder.features_key: features}
    return {name: stacks.flatten(0, 1) for name, stacks in observation.items()}


def update_value_normalizer(
    network: ActorCritic | ContinuousQNetwork, targets: Tensor, is_untrained: bool
) -> None:
    """Rescale the value head to `targets` with PopArt, so that the reward scale does not matter."""
    if is_untrained:
        network.value_head.initialize_scale(targets)
    network.value_head.fit_targets(targets, [network.get_output_layer()], VALUE_STATISTICS_RATE)


def compute_surrogate(ratio: Tensor, advantage: Tensor) -> Tensor:
    """Return the unclipped objective. At a ratio of 1 its gradient is `advantage * ∇ log π`."""
    return ratio * advantage


def compute_actor_critic_loss(
    network: ActorCritic,
    batch: PolicyGradientBatch,
    settings: PolicyGradientSettings,
    surrogate_function: Callable[[Tensor, Tensor], Tensor] = compute_surrogate,
) -> tuple[Tensor, Tensors]:
    """Compute the policy loss, plus the value loss, minus the entropy bonus.

    Args:
        network: The network to train.
        batch: The steps to train on.
        settings: Supplies the coefficients.
        surrogate_function: Maps probability ratios and advantages to the objective, all [batch].

    Returns:
        The scalar loss, and the detached metrics `loss`, `q`, `entropy`, `kl` and `value_loss`.
    """
    if batch.valid is not None:
        observation = flatten_sequences(network, batch.observation)
        steps = map_leaves(lambda tensor: tensor.flatten(0, 1), batch._replace(observation={}))
        batch = steps._replace(observation=observation)
    parameters, value = network(batch.observation)
    log_prob, entropy = network.distribution.compute_log_prob_and_entropy(parameters, batch.action)
    log_ratio = log_prob - batch.log_prob
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    surrogate = surrogate_function(ratio, batch.advantage)
    value_loss = network.value_head.compute_distance(value, batch.value_target[:, None])
    losses = settings.value_weight * value_loss - surrogate - settings.entropy * entropy
    kl = ratio - 1 - log_ratio
    if batch.valid is not None:
        losses, kl = losses * batch.valid, kl * batch.valid
    loss = losses.mean()
    metrics = {"loss": loss, "q": value, "entropy": entropy, "kl": kl, "value_loss": value_loss}
    return loss, {name: tensor.detach() for name, tensor in metrics.items()}
