"""Runs an actor's or the evaluator's network on `actors.device`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.acceleration.cuda_graph import CudaGraphExecutor
from qfleet_core.acceleration.executors import EagerExecutor, Executor
from qfleet_core.algorithms.base import load_algorithm
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import Network
from qfleet_core.settings import Config
from qfleet_core.specs import STATE_INPUT, EnvironmentSpec
from qfleet_core.utils.trees import map_leaves

HIGH_STREAM_PRIORITY = -1


class TransferringExecutor(Executor):
    """Runs functions with `executor` on `device`. They take any tensors, and return CPU tensors."""

    def __init__(self, executor: Executor, device: torch.device) -> None:
        self._executor = executor
        self._device = device

    def wrap_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Return `function`, with the transfers around it."""
        wrapped = cast(Callable[..., Any], self._executor.wrap_function(function))

        def run_on_device(*inputs: Any) -> Any:
            outputs = wrapped(*map_leaves(lambda tensor: tensor.to(self._device), inputs))
            return map_leaves(Tensor.cpu, outputs)

        return cast("Callable[P, R]", run_on_device)


class InferenceDevice:
    """The executor and the observations of a network on the device `name`.

    On a GPU it has a stream of its own, so it does not wait for a learner in the same process.
    Whatever touches the network must run within `activate_stream`.

    Attributes:
        device: The device.
        executor: Wraps the functions that call the network.
    """

    def __init__(self, config: Config, spec: EnvironmentSpec, name: str) -> None:
        algorithm = load_algorithm(config)
        self.device = torch.device(name)
        self.executor = algorithm.create_cpu_executor(config, spec)
        self._stream = None
        self._stacks: Tensors = {}
        self._stacks_time = -1
        if self.device.type == "cuda":
            self._stream = torch.cuda.Stream(self.device, priority=HIGH_STREAM_PRIORITY)
            executor = CudaGraphExecutor() if algorithm.static_step else EagerExecutor()
            self.executor = TransferringExecutor(executor, self.device)

    def activate_stream(self) -> AbstractContextManager:
        """Return a context in which CUDA calls use this object's device and stream."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def load_observation(self, trajectory: Trajectory, time: int) -> Tensors:
        """Return `trajectory.get_observations(time)` on the device.

        If the previous call was for the step before, only the newest frames are uploaded.
        """
        follows_previous = time == self._stacks_time + 1 and time > 0
        self._stacks_time = time
        if trajectory.stack_size == 1 or not follows_previous:
            stacks = trajectory.get_observations(time)
            self._stacks = {name: self._upload(array) for name, array in stacks.items()}
            return self._stacks
        (first_step_envs,) = (trajectory.history_length[time] == 0).nonzero()
        previous_stacks = self._stacks
        self._stacks = {}
        for name, frames in trajectory.frames.items():
            newest = self._upload(frames[trajectory.stack_size - 1 + time])[:, None]
            stack = self._stacks[name] = torch.cat([previous_stacks[name][:, 1:], newest], dim=1)
            if len(first_step_envs):
                indices = self._upload(first_step_envs)
                stack[indices] = newest[indices]
        return self._stacks

    def discard_observation(self) -> None:
        """Make the next `load_observation` upload whole stacks, as after a jump in time."""
        self._stacks_time = -1

    def _upload(self, array: Any) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.to(self.device) if self._stream else tensor


class RecurrentStep:
    """Runs the recurrent layer of `network`, if it has one, before a policy sees an observation."""

    def __init__(self, network: Network, executor: Executor) -> None:
        self._execute_step = executor.wrap_function(network.advance_state)

    def __call__(self, observation: Tensors) -> tuple[Tensors, np.ndarray | None]:
        """Return `observation` with that layer's features, and the next state."""
        if STATE_INPUT not in observation:
            return observation, None
        features, state = self._execute_step(observation)
        return observation | features, cast(Tensor, state).numpy()


def select_actor_gpu(name: str, actor_index: int, learner_count: int) -> str:
    """Return `name` or, for `cuda`, one of the visible GPUs. Learners take the first ones."""
    if name != "cuda":
        return name
    gpu_count = torch.cuda.device_count()
    return f"cuda:{max(gpu_count - 1 - actor_index % max(gpu_count - learner_count, 1), 0)}"
