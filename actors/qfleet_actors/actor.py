"""The actor, which collects one segment of experience per call."""

import math
from collections import deque
from functools import partial
from statistics import fmean

import numpy as np
import torch

from qfleet_actors.collector import TrajectoryCollector
from qfleet_actors.envs.pool.environment_pool import create_parallel_envs
from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_actors.inference import InferenceDevice, RecurrentStep, select_actor_gpu
from qfleet_core.acceleration.device_memory import explain_out_of_memory
from qfleet_core.acceleration.precision import enable_mixed_precision, uses_mixed_precision
from qfleet_core.algorithms.base import build_network, load_algorithm
from qfleet_core.data.evaluation import Episode, compute_mean_info
from qfleet_core.data.messages import ExperienceMessage, Stats
from qfleet_core.data.weights import Weights
from qfleet_core.errors import RunError
from qfleet_core.networks.torch_state import use_standard_settings
from qfleet_core.optim.flat_weights import FlatWeights
from qfleet_core.run_plan import RandomStream, RunPlan
from qfleet_core.utils.running_statistics import RunningStatistics
from qfleet_core.utils.serialization import (
    Arrays,
    add_prefix,
    decode_json,
    encode_json,
    strip_prefix,
)

RECENT_EPISODE_COUNT = 50
EXPLORATION_BUCKET_COUNT = 4
# The last rollout is shortened to at least this, so that its advantages are not too few.
MIN_TRUNCATED_ROLLOUT_LENGTH = 32

_explain_out_of_memory = partial(
    explain_out_of_memory, "an actor", "Lower actors.envs, or set actors.device=cpu."
)


class Actor:
    """Runs `actors.envs` environments with the algorithm's policy.

    Args:
        plan: The run's plan.
        index: The actor's index, which determines its seeds and exploration levels.
        recovery_policy: Handles failures of its environments. By default they are rebuilt.

    Attributes:
        weights_version: The version of the loaded weights, or -1 before the first.
        env_steps: The valid steps that this object has taken.
        episode_count: The episodes that this object has finished.
    """

    @_explain_out_of_memory()
    def __init__(
        self, plan: RunPlan, index: int, recovery_policy: RecoveryPolicy | None = None
    ) -> None:
        config = plan.config
        algorithm = load_algorithm(config)
        self.plan = plan
        self.index = index
        self.network = build_network(config, plan.spec).eval()
        self.flat_weights = FlatWeights(self.network)
        device_name = select_actor_gpu(plan.get_actor_device(index), index, config.learner.count)
        self.inference = InferenceDevice(config, plan.spec, device_name)
        with use_standard_settings(), self.inference.activate_stream():
            policy_network = self.network
            self._policy_weights = self.flat_weights
            if device_name != "cpu":  # The adder works on the CPU, and keeps that copy.
                policy_network = build_network(config, plan.spec).eval().to(device_name)
                self._policy_weights = FlatWeights(policy_network)
            if uses_mixed_precision(plan, is_learner=False):
                enable_mixed_precision(policy_network, self.inference.device)
            self.policy = algorithm.policy(policy_network, plan, index, self.inference.executor)
            self._run_recurrent_step = RecurrentStep(policy_network, self.inference.executor)
            self.adder = algorithm.create_adder(self.network, plan)
        self.weights_version = -1
        self.env_steps = 0
        self.episode_count = 0
        self._used_weights_version = -1
        self._segment_count = 0
        self._max_abs_reward = 0.0
        self._recent_episodes: deque[Episode] = deque(maxlen=RECENT_EPISODE_COUNT)
        self._last_return_by_env: dict[int, float] = {}

        self.envs = create_parallel_envs(
            config,
            config.env,
            config.actors.envs,
            plan.get_first_env_index(index),
            recovery_policy or RecoveryPolicy(),
            private_generators=plan.private_generators,
            is_for_training=True,
            is_restorable=config.runner == "local",
        )
        try:
            self.policy_state = self.policy.create_initial_state(self.envs.env_count)
            self.collector = TrajectoryCollector(
                self.envs, plan.spec, config.env, plan.segment_length, self.adder.lookahead
            )
            base_seed = int(plan.create_rng(RandomStream.ENVIRONMENTS).integers(2**30))
            self._seed = base_seed + index * self.envs.env_count
            self._apply_new_env_calls()
            self.collector.reset(self._seed)
        except BaseException:
            self.close()
            raise

    @property
    def can_collect(self) -> bool:
        """Whether it has weights. A synchronous algorithm needs ones that it has not used yet."""
        return self.weights_version > self._used_weights_version

    def load_weights(self, weights: Weights) -> None:
        """Act with `weights` from the next segment on."""
        self.flat_weights.load_weights(weights)
        if self._policy_weights is not self.flat_weights:
            with self.inference.activate_stream():
                self._policy_weights.vector.copy_(self.flat_weights.vector)
        self.weights_version = weights.version

    def allow_weight_reuse(self) -> None:
        """Allow another rollout with the same weights, because the queue lost the previous one."""
        self._used_weights_version = -1

    def collect_segment(self, total_env_steps: int) -> ExperienceMessage:
        """Step the environments for one segment, and return the message for the buffer.

        Args:
            total_env_steps: The steps of all actors so far, which drive the schedules.

        Raises:
            RunError: If an observation or a reward is NaN or infinite.
        """
        collector = self.collector
        first_new_time = collector.time
        self._apply_new_env_calls()
        with self.inference.activate_stream():
            progress = self.plan.compute_progress(total_env_steps)
            self.policy.begin_segment(progress, self.weights_version)
        with _explain_out_of_memory():
            self._fill_trajectory(self._get_step_budget(total_env_steps))
        self._check_finite()
        with use_standard_settings():
            experience = self.adder.build_experience(collector.trajectory, self.weights_version)
        message = ExperienceMessage(
            actor_index=self.index,
            weights_version=self.weights_version,
            experience=experience,
            observation_statistics=self._compute_observation_statistics(),
        )
        self.env_steps += int(np.count_nonzero(collector.trajectory.valid[first_new_time:]))
        max_abs_reward = float(np.abs(collector.trajectory.reward).max())
        self._max_abs_reward = max(self._max_abs_reward, max_abs_reward)
        for episode in collector.pop_finished_episodes():
            self.episode_count += 1
            self._recent_episodes.append(episode)
            self._last_return_by_env[episode.env_index] = episode.episode_return
        collector.start_next_segment()
        self._segment_count += 1
        if self.plan.buffer_type.is_synchronous:
            self._used_weights_version = self.weights_version
        return message

    def get_stats(self) -> Stats:
        """Return the actor's metrics, as `status.json` shows them."""
        stats: Stats = {
            "env_steps": self.env_steps,
            "episodes": self.episode_count,
            "version": self.weights_version,
            "env_seconds": self.collector.env_seconds,
        }
        if self._segment_count:
            stats["max_abs_reward"] = self._max_abs_reward
        if episodes := self._recent_episodes:
            stats["return"] = sum(episode.episode_return for episode in episodes) / len(episodes)
            stats |= add_prefix("info.", compute_mean_info(episodes))
        return stats | self.policy.get_stats() | self._get_exploration_bucket_stats()

    def close(self) -> None:
        """Close the environments."""
        self.envs.close()

    def state_dict(self) -> Arrays:
        """Return all that later segments depend on, by stored key. Call it between segments.

        The result is empty if the environments cannot be restored.
        """
        env_state = self.envs.get_state()
        if env_state is None:
            return {}
        return {
            "envs": encode_json(env_state),
            "layout": encode_json(self._layout),
            **add_prefix("policy.", self.policy_state),
            "policy.rng": encode_json(self.policy.rng.bit_generator.state),
            **add_prefix("recorder.", self.collector.state_dict()),
        }

    def load_state_dict(self, state: Arrays) -> None:
        """Continue from the result of `state_dict`. If that is impossible, start new episodes."""
        if not state or decode_json(state["layout"]) != self._layout:
            return
        if not self.envs.restore_state(decode_json(state["envs"])):
            self.collector.reset(self._seed)
            return
        self.policy.rng.bit_generator.state = decode_json(state["policy.rng"])
        self.policy_state = {name: state[f"policy.{name}"] for name in self.policy_state}
        self.collector.load_state_dict(strip_prefix("recorder.", state))

    @property
    def _layout(self) -> list[int]:
        """The sizes that a stored state must match."""
        return [self.envs.env_count, self.adder.lookahead]

    def _apply_new_env_calls(self) -> None:
        if calls := self.plan.env_calls[len(self.envs.env_calls) :]:
            self.envs.call_envs(calls)

    def _get_step_budget(self, total_env_steps: int) -> int | None:
        """Return the valid steps after which to end a synchronous rollout that passes `steps`."""
        plan = self.plan
        remaining_steps = plan.config.steps - total_env_steps
        rollout_steps = plan.env_count * plan.segment_length
        if not plan.buffer_type.is_synchronous or remaining_steps >= rollout_steps:
            return None
        return math.ceil(remaining_steps / plan.actor_count)

    def _fill_trajectory(self, step_budget: int | None) -> None:
        collector = self.collector
        inference = self.inference
        inference.discard_observation()
        while not collector.is_full:
            # Environments run outside inference mode, because they may use autograd.
            with torch.inference_mode(), inference.activate_stream():
                state = self.policy.reset_state(self.policy_state, collector.episode_start)
                observation = inference.load_observation(collector.trajectory, collector.time)
                observation, next_state = self._run_recurrent_step(observation)
                output = self.policy.act(observation, state)
            if step_budget is not None and collector.time >= MIN_TRUNCATED_ROLLOUT_LENGTH:
                valid_count = np.count_nonzero(collector.trajectory.valid[: collector.time])
                if valid_count >= step_budget:
                    collector.truncate_segment(output.extras)
                    return
            self.policy_state = output.state
            collector.step(output.action, output.extras, next_state)

    def _get_exploration_bucket_stats(self) -> Stats:
        """Return the mean exploration level and last return of a few groups of environments."""
        levels = self.policy.get_exploration_levels()
        if levels is None:
            return {}
        envs_by_bucket: dict[int, list[int]] = {}
        for env_index in sorted(self._last_return_by_env):
            bucket = env_index * EXPLORATION_BUCKET_COUNT // self.envs.env_count
            envs_by_bucket.setdefault(bucket, []).append(env_index)
        stats = {}
        for bucket, env_indices in envs_by_bucket.items():
            stats[f"rung{bucket}.level"] = fmean(levels[env_indices].tolist())
            stats[f"rung{bucket}.return"] = fmean(self._last_return_by_env[i] for i in env_indices)
        return stats

    def _compute_observation_statistics(self) -> RunningStatistics | None:
        trajectory = self.collector.trajectory
        if "vector" not in trajectory.frames or not self.plan.config.network.normalize:
            return None
        vectors = trajectory.frames["vector"][trajectory.stack_size - 1 :][: trajectory.length]
        return RunningStatistics.from_vectors(vectors[trajectory.valid[: trajectory.length]])

    def _check_finite(self) -> None:
        """Raise `RunError` for the earliest observation or reward that is not finite."""
        trajectory = self.collector.trajectory
        history = trajectory.stack_size - 1
        # Each is (name, values, time offset). A reward arrives with the next observation.
        fields = [("observation", frames[history:], 0) for frames in trajectory.frames.values()]
        fields.append(("reward", trajectory.reward, 1))
        violations = []
        for name, values, time_offset in fields:
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                position = tuple(np.argwhere(~np.isfinite(values))[0])
                violations.append((position[0] + time_offset, name, position[1], values[position]))
        if violations:
            time, name, env_index, value = min(violations)
            step = self._segment_count * trajectory.length + time
            raise RunError(
                f"the {name} is {value} in actor {self.index}, environment {env_index}, "
                f"at its step {step}"
            )
