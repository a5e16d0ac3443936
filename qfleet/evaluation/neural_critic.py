"""A critic that fits a network for V and Q to a rollout of a trained run's policy."""

import os
from contextlib import closing
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qfleet.evaluation.stored_environment import load_runnable_snapshot
from qfleet.inference.model import InferenceModel
from qfleet.inference.policy import TrainedPolicy
from qfleet.system.working_directory import allow_working_directory_imports
from qfleet_actors.collector import TrajectoryCollector
from qfleet_actors.envs.batching import create_batched_env
from qfleet_actors.inference import RecurrentStep
from qfleet_core.acceleration.executors import EagerExecutor
from qfleet_core.action_spec import ActionSpec
from qfleet_core.algorithm_settings import GradientSettings
from qfleet_core.algorithms.base import GradientUpdater, UpdateResult
from qfleet_core.algorithms.final_frames import bootstrap_final_frames
from qfleet_core.algorithms.policy_gradient import (
    compute_rollout_values,
    select_valid_steps,
    update_value_normalizer,
)
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.errors import UsageError
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.continuous_q import ActionInputQNetwork
from qfleet_core.networks.torch_state import GeneratorMode, use_standard_settings
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.returns import compute_gae
from qfleet_core.run_plan import RunPlan
from qfleet_core.settings import Config, EnvSettings, NetworkSettings
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.running_statistics import RunningStatistics
from qfleet_core.utils.trees import map_leaves

ENV_COUNT = 8
MIN_STEPS = 2 * ENV_COUNT
# TD(0) propagates value by one step per iteration, so it needs many short iterations.
ITERATION_COUNT = 500
BATCHES_PER_ITERATION = 6
BATCH_SIZE = 256
# Monte Carlo targets bootstrap only at a truncation, so they are recomputed less often.
MONTE_CARLO_TARGET_PERIOD = 20


class CriticNetwork(ActionInputQNetwork):
    """One network for both Q and V.

    Its action input is the action, one-hot if it is discrete, followed by a 1. An input of all
    zeros stands for the policy's own action, and so gives V.
    """

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        is_discrete = spec.action.kind == "discrete"
        one_hot_size = max(spec.action.head_sizes) if is_discrete else 0
        size = spec.action.size * (one_hot_size or 1) + 1
        input_spec = ActionSpec("continuous", (size,), "float32", (-1,) * size, (1,) * size)
        super().__init__(config, replace(spec, action=input_spec, has_action_mask=False))
        self.one_hot_size = one_hot_size

    def compute_action_value(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return Q [batch] of `action` [batch, action size]."""
        if self.one_hot_size:
            action = torch.nn.functional.one_hot(action, self.one_hot_size).flatten(1)
        action_input = torch.cat([action.float(), torch.ones(len(action), 1)], dim=1)
        return self.compute_q(self.compute_features(observation), action_input).squeeze(1)

    def maximize_q(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the zero input and V: in policy evaluation, the policy replaces the maximum."""
        action_input = features.new_zeros(len(features), self.action_layer.in_features)
        return action_input, self.compute_q(features, action_input)


class CriticBatch(NamedTuple):
    """B steps: `observation` [B, stack_size, ...], `action` [B, action size] and `target` [B]."""

    observation: Tensors
    action: Tensor
    target: Tensor


class CriticUpdater(GradientUpdater):
    """Regresses both V and Q on the same targets."""

    network: CriticNetwork

    def compute_step(self, batch: CriticBatch) -> UpdateResult:
        """Take one gradient step on the squared error, in units of the value head's scale."""
        state_value = self.network.compute_value(batch.observation)
        action_value = self.network.compute_action_value(batch.observation, batch.action)
        errors = torch.stack([state_value, action_value]) - batch.target
        loss = (errors / self.network.value_head.scale).square().mean()
        return UpdateResult({"grad_norm": self.main_group.minimize_loss(loss)})


class NeuralCritic:
    """The values of a run's ε-greedy policy. Create one with `estimate_values`.

    Its methods take raw observations and the environment's own actions, one or a batch. With
    `env.stack`, an observation is treated as the first of an episode. The values depend on
    the observation alone, even if the policy is recurrent.
    """

    def __init__(self, network: CriticNetwork, policy: TrainedPolicy) -> None:
        self._network = network.requires_grad_(False)
        self._policy = policy

    def v(self, observation: Any) -> Any:
        """Return the expected discounted return from `observation`.

        Args:
            observation: One observation, or a batch.

        Returns:
            A float, or an array of shape [batch].

        Raises:
            ValueError: If `observation` is invalid, as for `TrainedPolicy.act`.
        """
        stacks, is_single = self._policy.preprocess_observation(observation)
        values = self._network.compute_value(stacks)
        return values.item() if is_single else values.numpy()

    def q(self, observation: Any, action: Any) -> Any:
        """Return the expected discounted return after taking `action` in `observation`.

        Args:
            observation: One observation, or a batch.
            action: One action, or a batch of shape [batch, *action shape].

        Returns:
            A float, or an array of shape [batch].

        Raises:
            ValueError: If `observation` is invalid, as for `TrainedPolicy.act`.
        """
        stacks, is_single = self._policy.preprocess_observation(observation)
        actions = self._policy.model.action_decoder.encode_actions(
            self._policy.spec.action.flatten_action(action)
        )
        values = self._network.compute_action_value(stacks, actions)
        return values.item() if is_single else values.numpy()


@allow_working_directory_imports()
def fit_neural_critic(
    run: str | os.PathLike, gamma: float | None, use_td: bool, steps: int, epsilon: float, seed: int
) -> NeuralCritic:
    """Collect a rollout of `run`'s policy, and fit a critic to it. See `estimate_values`."""
    if steps < MIN_STEPS:
        raise UsageError(f"steps is {steps}: it should be at least {MIN_STEPS}")
    if not 0 <= epsilon <= 1:
        raise UsageError(f"epsilon is {epsilon}: it should be from 0 to 1")
    snapshot = load_runnable_snapshot(run)
    if snapshot.spec.action.kind == "hybrid":
        raise UsageError("estimate_values does not support hybrid actions")
    policy = TrainedPolicy(snapshot)
    rng = np.random.default_rng(seed)
    trajectory = _collect_trajectory(policy.model, snapshot.config.env, steps, epsilon, rng)
    if gamma is None:
        gamma = snapshot.config.algorithm.gamma
    # The critic's optimizer and layers have default settings, whatever the run's were.
    config = snapshot.config.model_copy(
        update={
            "algorithm": GradientSettings(name="critic", gamma=gamma),
            "network": NetworkSettings(),
        }
    )
    with use_standard_settings():
        generator = torch.Generator().manual_seed(seed)
        with GeneratorMode(generator):
            network = CriticNetwork(config, snapshot.spec)
        plan = RunPlan(config, snapshot.spec)
        updater = CriticUpdater(network, plan, LearnerGroup(), EagerExecutor())
        _train_critic(updater, trajectory, use_td, generator)
    return NeuralCritic(network, policy)


def _collect_trajectory(
    model: InferenceModel,
    settings: EnvSettings,
    step_count: int,
    epsilon: float,
    rng: np.random.Generator,
) -> Trajectory:
    """Take ε-greedy steps in `ENV_COUNT` environments, `step_count` in all."""
    with closing(create_batched_env(settings, ENV_COUNT, is_for_training=True)) as envs:
        collector = TrajectoryCollector(envs, model.spec, settings, step_count // ENV_COUNT)
        collector.reset(int(rng.integers(2**30)))
        run_recurrent_step = RecurrentStep(model.network, EagerExecutor())
        while not collector.is_full:
            observation, next_state = run_recurrent_step(collector.get_observation())
            greedy_actions = model.network.select_greedy_action(observation).numpy()
            if "mask" in observation:
                masks = observation["mask"][:, -1].numpy()
                random_actions = (rng.random(masks.shape) + masks).argmax(axis=2)
            else:
                env_actions = model.spec.action.sample_actions(envs.env_count, rng)
                random_actions = model.action_decoder.encode_actions(env_actions).numpy()
            is_random = rng.random((envs.env_count, 1)) < epsilon
            collector.step(
                np.where(is_random, random_actions, greedy_actions), next_state=next_state
            )
    return collector.trajectory


def _train_critic(
    updater: CriticUpdater, trajectory: Trajectory, use_td: bool, generator: torch.Generator
) -> None:
    """Alternate between computing targets with the current V, and regressing on them."""
    network = updater.network
    # From here on, tensors are [envs, time, ...].
    observations, actions, valid = map_leaves(
        lambda array: torch.from_numpy(array.swapaxes(0, 1).copy()),
        (trajectory.get_observations(slice(None)), trajectory.action, trajectory.valid),
    )
    valid_observations, valid_actions = select_valid_steps(valid, (observations, actions))
    if "vector" in valid_observations:
        newest_vectors = valid_observations["vector"][:, -1].numpy()
        if statistics := RunningStatistics.from_vectors(newest_vectors):
            network.set_observation_statistics(statistics)
    target_period = 1 if use_td else MONTE_CARLO_TARGET_PERIOD
    gae_lambda = 0.0 if use_td else 1.0
    for iteration in range(ITERATION_COUNT):
        if iteration % target_period == 0:
            values = compute_rollout_values(network.compute_value, observations)
            targets = _compute_targets(
                network, trajectory, values, updater.settings.gamma, gae_lambda
            )
            dataset = CriticBatch(valid_observations, valid_actions, targets[valid])
        update_value_normalizer(network, dataset.target, is_untrained=iteration == 0)
        updater.set_learning_rate(updater.compute_learning_rate(iteration / ITERATION_COUNT))
        shape = (BATCHES_PER_ITERATION, BATCH_SIZE)
        for indices in torch.randint(len(dataset.target), shape, generator=generator):
            updater.update(map_leaves(itemgetter(indices), dataset))


def _compute_targets(
    network: CriticNetwork, trajectory: Trajectory, values: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Return the λ-returns [envs, time], given `values` [envs, time + 1]."""
    rewards, terminated = bootstrap_final_frames(network, trajectory, gamma)
    advantages = compute_gae(
        rewards=rewards.T,
        values=values.numpy(),
        terminated=terminated.T,
        done=trajectory.done.T,
        gamma=gamma,
        gae_lambda=gae_lambda,
    )
    return torch.from_numpy(advantages) + values[:, :-1]
