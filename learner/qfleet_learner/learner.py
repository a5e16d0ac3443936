"""The learner, which trains on one sample per call."""

from collections import deque
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np
import torch

from qfleet_core.acceleration.device_memory import explain_out_of_memory
from qfleet_core.acceleration.executors import Executor
from qfleet_core.acceleration.precision import (
    enable_mixed_precision,
    uses_mixed_precision,
)
from qfleet_core.algorithms.base import (
    UpdateResult,
    build_network,
    load_algorithm,
    select_generator,
)
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.data.demonstrations import Demonstrations
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.messages import PriorityUpdate, Sample, SampleKeys, Stats
from qfleet_core.data.weights import Weights
from qfleet_core.errors import RunError
from qfleet_core.networks.torch_state import flush_denormals, use_standard_settings
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.run_plan import RandomStream, RunPlan
from qfleet_core.utils.running_statistics import RunningStatistics, merge_statistics
from qfleet_core.utils.serialization import Arrays
from qfleet_learner.demonstrations import BehaviorCloner, ReplayMixer
from qfleet_learner.device_transfer import BatchLoader, DeviceToHostCopy
from qfleet_learner.devices import select_device, should_cache_frames
from qfleet_learner.executors.fused_updates import FusedUpdates
from qfleet_learner.executors.selection import select_executor
from qfleet_learner.frame_cache import FrameCache

_explain_out_of_memory = partial(
    explain_out_of_memory,
    "the learner",
    "Lower algorithm.batch_size, algorithm.rollout or replay.capacity, or set "
    "learner.frame_cache=false.",
)


class Learner:
    """Runs the algorithm's updater on `learner.device`.

    For a custom algorithm or encoder, it seeds torch's global generators.

    Args:
        plan: The run's plan.
        state: The state to continue from. Default: a new network.
        learner_group: The data-parallel learners. Default: this one alone.
        executor: Runs the update step. Default: the fastest one that is safe.
        fuses_updates: Whether to launch a sample's updates together. Default: on a GPU.
    """

    @_explain_out_of_memory()
    @use_standard_settings()
    def __init__(
        self,
        plan: RunPlan,
        state: LearnerState | None = None,
        learner_group: LearnerGroup | None = None,
        executor: Executor | None = None,
        fuses_updates: bool | None = None,
    ) -> None:
        self.plan = plan
        self.device = select_device(plan.learner_device)
        self.learner_group = learner_group or LearnerGroup()
        self.executor = executor or select_executor(plan, self.device)
        seed = int(plan.create_rng(RandomStream.LEARNER).integers(2**63))
        if plan.config.has_custom_torch_code:
            torch.manual_seed(seed)
        generator = select_generator(plan.config).manual_seed(seed)
        network = build_network(plan.config, plan.spec, generator).to(self.device)
        if uses_mixed_precision(plan, is_learner=True):
            enable_mixed_precision(network, self.device)
        updater_class = load_algorithm(plan.config).updater
        self.updater = updater_class(network, plan, self.learner_group, self.executor)
        self.updater.generator.set_state(generator.get_state())
        frame_cache = None
        if should_cache_frames(plan, self.device):
            shard_indices = plan.get_shard_indices(self.learner_group.rank)
            frame_cache = FrameCache(plan, shard_indices, self.device)
        self.batch_loader = BatchLoader(plan.replay_spec, self.device, frame_cache)
        if fuses_updates is None:
            # Learners of a group could disagree on it, if only one's sample carries its frames.
            fuses_updates = self.device.type == "cuda" and self.learner_group.world_size == 1
        self._fused_updates = None
        self._mixer = self._cloner = None
        if plan.demonstrations:
            demonstrations = Demonstrations.from_arrays(plan.demonstrations)
            if plan.buffer_type.is_replay:
                self._mixer = ReplayMixer(demonstrations, self.updater)
            else:
                self._cloner = BehaviorCloner(demonstrations, self.updater)
        if fuses_updates and not self._mixer:
            self._fused_updates = FusedUpdates(self.updater, self.executor, self.batch_loader)
        self.observation_statistics: RunningStatistics | None = None
        self._metrics: Stats = {}
        self._pending_results: deque[tuple[SampleKeys | None, DeviceToHostCopy]] = deque()
        if state:
            self._load_state(state)

    @property
    def update_count(self) -> int:
        """The number of updates so far, which is also the version of the weights."""
        return self.updater.update_count

    def advance_version(self, min_version: int) -> None:
        """Raise the update count to `min_version`, so that actors take these weights as new."""
        self.updater.update_count = max(self.update_count, min_version)

    @_explain_out_of_memory()
    @use_standard_settings()
    @flush_denormals()
    def learn_from_sample(self, sample: Sample, env_steps: int) -> list[PriorityUpdate]:
        """Update the network on each batch of `sample`.

        Args:
            sample: From the experience buffer.
            env_steps: The steps of all actors so far, which drive the schedules.

        Returns:
            New priorities. On a GPU they are those of the previous sample, so that the host never
            waits for the device; `collect_priority_updates` returns the rest.
        """
        sample = self._synchronize_sample(sample)
        is_first_sample = self.updater.is_first_update
        learning_rate = self.updater.compute_learning_rate(self.plan.compute_progress(env_steps))
        self.updater.set_learning_rate(learning_rate)
        self._metrics["lr"] = learning_rate
        # The normalizer changes after the updates, so that on-policy data meets the network that
        # collected it. Only the first sample sets it beforehand too.
        if self.observation_statistics is None:
            self._set_normalizer(sample.observation_statistics)
        if self._fused_updates and (result := self._fused_updates.try_updates(sample)):
            results = [result]
        else:
            results = list(map(self._learn_from_batch, self.batch_loader.load_batches(sample)))
        if sample.observation_statistics:
            self.observation_statistics = merge_statistics(
                self.observation_statistics, sample.observation_statistics
            )
            self._set_normalizer(self.observation_statistics)
        is_cloning = is_first_sample or env_steps <= self.plan.config.demonstrations.cloning_steps
        if self._cloner and is_cloning:
            results[-1].metrics["cloning_loss"] = self._cloner.train_policy()
        self._start_download(sample.keys, results)
        return self.collect_priority_updates(pending_count=int(self.device.type == "cuda"))

    def collect_priority_updates(self, pending_count: int = 0) -> list[PriorityUpdate]:
        """Wait for the results of all but the last `pending_count` samples.

        Raises:
            RunError: If a metric or a priority is NaN or infinite.
        """
        updates = []
        while len(self._pending_results) > pending_count:
            keys, download = self._pending_results.popleft()
            metrics, priorities = download.wait_for_arrays()
            self._check_finite(metrics)
            self._metrics |= {name: float(value) for name, value in metrics.items()}
            if keys:
                self._check_finite({"priority": priorities})
                updates.append(PriorityUpdate(keys, priorities))
        return updates

    def get_weights(self) -> Weights:
        """Return a copy of the network's weights. Raises `RunError` if they are not finite."""
        weights = self.updater.weights.get_weights(self.update_count)
        self._check_finite({"weights": weights.values})
        return weights

    def get_state(self) -> LearnerState:
        """Return a copy of the complete state. Raises `RunError` if it is not finite."""
        updater_arrays = {
            name: tensor.to("cpu", copy=True).numpy()
            for name, tensor in self.updater.get_state_tensors().items()
            if tensor is not self.updater.weights.vector
        }
        cuda_rng_state = None
        if self._uses_cuda_generator:
            cuda_rng_state = torch.cuda.get_rng_state(self.device).numpy()
        state = LearnerState(
            weights=self.updater.weights.get_weights(self.update_count),
            updater_arrays=updater_arrays,
            observation_statistics=self.observation_statistics,
            cpu_rng_state=self.updater.generator.get_state().numpy(),
            cuda_rng_state=cuda_rng_state,
        )
        self._check_finite({"weights": state.weights.values} | state.to_arrays())
        return state

    def get_stats(self) -> Stats:
        """Return the update count and the metrics of the last update."""
        stats = self._metrics | {"updates": self.update_count}
        if self.device.type == "cuda":
            stats["gpu_bytes"] = torch.cuda.memory_reserved(self.device)
        return stats

    @property
    def _uses_cuda_generator(self) -> bool:
        return self.device.type == "cuda" and self.plan.config.has_custom_torch_code

    def _learn_from_batch(self, batch: Any) -> UpdateResult:
        if not self._mixer:
            return self.updater.update(batch)
        result = self.updater.update(self._mixer.extend_batch(batch))
        if result.priorities is None:
            return result
        return result._replace(priorities=result.priorities[: len(batch.reward)])

    def _load_state(self, state: LearnerState) -> None:
        self.updater.weights.load_weights(state.weights)
        for name, tensor in self.updater.get_state_tensors().items():
            if name in state.updater_arrays:
                tensor.copy_(torch.tensor(state.updater_arrays[name]))
        self.updater.update_count = state.weights.version
        self.updater.is_first_update = state.weights.version == 0
        self.observation_statistics = state.observation_statistics
        if state.cpu_rng_state is not None:
            self.updater.generator.set_state(torch.tensor(state.cpu_rng_state))
        if state.cuda_rng_state is not None and self._uses_cuda_generator:
            torch.cuda.set_rng_state(torch.tensor(state.cuda_rng_state), self.device)

    def _synchronize_sample(self, sample: Sample) -> Sample:
        """Give learners with different samples the same statistics and weight normalization."""
        data = sample.data
        if self.learner_group.world_size == 1 or not isinstance(data, TransitionBatch):
            return sample
        vector_spec = self.plan.spec.inputs.get("vector")
        feature_count = vector_spec.shape[0] if vector_spec else 0
        own_statistics = sample.observation_statistics or RunningStatistics(
            0, np.zeros(feature_count), np.zeros(feature_count)
        )
        own_max_weights = cast(np.ndarray, sample.max_weights)
        parts: list[Any] = [
            own_max_weights,
            [own_statistics.count],
            own_statistics.mean,
            own_statistics.variance,
        ]
        gathered = self.learner_group.all_gather_numbers(np.concatenate(parts))
        all_max_weights, counts, means, variances = np.hsplit(
            gathered, np.cumsum([len(part) for part in parts[:-1]])
        )
        all_statistics = [
            RunningStatistics(int(count), mean, variance) if count else None
            for (count,), mean, variance in zip(counts, means, variances, strict=True)
        ]
        scale = (own_max_weights / all_max_weights.max(axis=0)).astype(np.float32)
        weight = data.weight.reshape(sample.batch_count, -1) * scale[:, None]
        return replace(
            sample,
            data=data._replace(weight=weight.ravel()),
            observation_statistics=reduce(merge_statistics, all_statistics),
        )

    def _set_normalizer(self, statistics: RunningStatistics | None) -> None:
        if statistics:
            self.updater.network.set_observation_statistics(statistics)

    def _start_download(self, keys: SampleKeys | None, results: list[UpdateResult]) -> None:
        metrics = {name: tensor.mean() for name, tensor in results[-1].metrics.items()}
        priorities = None
        if keys:
            if any(result.priorities is None for result in results):
                raise RunError("replay.prioritized is true, but the updater returns no priorities")
            priorities = torch.cat([r.priorities for r in results if r.priorities is not None])
        self._pending_results.append((keys, DeviceToHostCopy((metrics, priorities), self.device)))

    def _check_finite(self, arrays: Arrays) -> None:
        for name, values in arrays.items():
            if not np.isfinite(values).all():
                raise RunError(
                    f"the learner's {name} became NaN or infinite by update {self.update_count}. "
                    "Rewards and observations were finite: try a lower algorithm.lr."
                )
