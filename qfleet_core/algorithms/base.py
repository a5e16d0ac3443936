"""The parts of an algorithm.

In each actor, a `Policy` chooses actions and an `Adder` turns the trajectory into experience for
the buffer. In the learner, an `Updater` trains the network on batches from that buffer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.acceleration.executors import EagerExecutor, Executor, RecordingExecutor
from qfleet_core.algorithm_settings import GradientSettings
from qfleet_core.data.messages import Experience, Stats
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.networks.torch_state import GeneratorMode, use_standard_settings
from qfleet_core.optim.flat_weights import FlatWeights, list_trainable_parameters
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.optim.optimizers import Optimizer, create_optimizer
from qfleet_core.optim.parameter_group import ParameterGroup
from qfleet_core.run_plan import RandomStream, RunPlan
from qfleet_core.settings import AlgorithmSettings, Config
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.imports import import_object
from qfleet_core.utils.serialization import Arrays, add_prefix

FINAL_LEARNING_RATE_FRACTION = 0.01
# The group whose optimizer state is stored without a prefix.
MAIN_GROUP = "main"


class Adder(ABC):
    """Turns an actor's trajectory into the experience that the buffer takes.

    Args:
        network: The actor's network.
        plan: The run's plan.

    Attributes:
        lookahead: The number of steps past a segment's end that `build_experience` needs.
    """

    lookahead = 0

    def __init__(self, network: Network, plan: RunPlan) -> None:
        self.network = network
        self.plan = plan

    @abstractmethod
    def build_experience(self, trajectory: Trajectory, weights_version: int) -> Experience | None:
        """Return the segment's experience.

        The result must not share memory with `trajectory`, which the actor overwrites. It may be
        None if there is nothing to learn from, unless the algorithm is synchronous.
        """


class PolicyOutput(NamedTuple):
    """The result of `Policy.act`. Every array has the environments as its first axis.

    Attributes:
        action: [envs, action size].
        extras: Other outputs that the adder needs. They become `Trajectory.extras`.
        state: The state to pass to the next call.
    """

    action: np.ndarray
    extras: Arrays
    state: Arrays


class Policy(ABC):
    """Chooses the actions of one actor's environments.

    Whatever it carries from one step to the next belongs in its state, which the actor keeps and
    checkpoints. The actor also loads weights into `network`, between segments.

    Args:
        network: The actor's network.
        plan: The run's plan.
        actor_index: The index of the actor.
        executor: Use it to wrap the part of `act` that works on tensors.

    Attributes:
        default_adder: The adder that understands this policy's extras.
        rng: The source of all its randomness. The actor checkpoints it.
    """

    default_adder: ClassVar[type[Adder]]

    def __init__(
        self, network: Network, plan: RunPlan, actor_index: int, executor: Executor
    ) -> None:
        self.network = network
        self.plan = plan
        self.rng = plan.create_rng(RandomStream.POLICY, actor_index)

    def create_initial_state(self, env_count: int) -> Arrays:
        """Return the state of `env_count` environments. Its keys are stored in checkpoints."""
        return {}

    def reset_state(self, state: Arrays, episode_start: np.ndarray) -> Arrays:
        """Return `state`, reset for the environments where `episode_start` [envs] is true."""
        return state

    def begin_segment(self, progress: float, weights_version: int) -> None:
        """Update the schedules. `progress` runs from 0 to 1 over the run."""
        return

    @abstractmethod
    def act(self, observation: Tensors, state: Arrays) -> PolicyOutput:
        """Choose an action for each environment. It runs under `torch.inference_mode`."""

    def get_exploration_levels(self) -> np.ndarray | None:
        """Return each environment's ε or noise scale, or None if the policy has no such number."""
        return None

    def get_stats(self) -> Stats:
        """Return metrics for the actor's status."""
        return {}


class UpdateResult(NamedTuple):
    """The result of one update. Its tensors stay on the learner's device.

    Attributes:
        metrics: The mean of each tensor is reported under its name.
        priorities: [batch]. The new priorities, for replay.
        target_statistics: What a value head needs to rescale itself after the step.
    """

    metrics: Tensors
    priorities: Tensor | None = None
    target_statistics: Tensors | None = None


class Updater(ABC):
    """Trains the network, in the learner.

    Args:
        network: The online network, already on the learner's device.
        plan: The run's plan.
        learner_group: The data-parallel learners.
        executor: Decides how `compute_step` runs.

    Attributes:
        weights: The network's weights. These are what actors receive.
        parameter_groups: The groups that `add_parameter_group` created, by name.
        update_count: The number of updates so far, which is also the version of the weights.
        is_first_update: Whether the run has made no update yet.
        generator: The CPU generator for its random draws, which is seeded and checkpointed. For a
            custom algorithm it is torch's global generator.
    """

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        self.network = network
        self.plan = plan
        self.settings = plan.config.algorithm
        self.learner_group = learner_group
        self.weights = FlatWeights(network)
        self.parameter_groups: dict[str, ParameterGroup] = {}
        self.update_count = 0
        self.is_first_update = True
        self.generator = select_generator(plan.config)
        self._execute_step = executor.wrap_step(self)

    @property
    def is_untrained(self) -> bool:
        """Whether the network still has its random initialization."""
        return self.is_first_update and not self.plan.config.init

    def add_parameter_group(
        self,
        name: str,
        module: nn.Module,
        optimizer_factory: Callable[[Tensor], Optimizer],
        *,
        needed_by_actors: bool,
        max_grad_norm: float | None = None,
        learning_rate_scale: float = 1.0,
    ) -> ParameterGroup:
        """Create a group that trains the parameters of `module`. Call it from `__init__`.

        Args:
            name: Identifies the group's state in checkpoints.
            module: If `needed_by_actors`, the network or one of its submodules. Otherwise a module
                outside the network, such as a critic, on the same device.
            optimizer_factory: Creates the optimizer of a flat parameter vector.
            needed_by_actors: If False, the module is checkpointed but never sent to actors.
            max_grad_norm: The norm to which the group's gradient is clipped.
            learning_rate_scale: The group's learning rate as a multiple of `algorithm.lr`.
        """
        if name in self.parameter_groups:
            raise ValueError(f"there is already a parameter group named {name!r}")
        if name == MAIN_GROUP and not needed_by_actors:
            raise ValueError(f"the name {name!r} is reserved for a group of the network")
        parameters = list_trainable_parameters(module)
        network_parameters = set(self.network.parameters())
        if any((parameter in network_parameters) != needed_by_actors for parameter in parameters):
            raise ValueError(
                f"parameter group {name!r} has needed_by_actors={needed_by_actors}, so its module "
                f"must be {'inside' if needed_by_actors else 'outside'} the network"
            )
        weights = self.weights if needed_by_actors else FlatWeights(module)
        group = ParameterGroup(
            parameters=parameters,
            optimizer=optimizer_factory(weights.get_slice(parameters)),
            learning_rate=weights.vector.new_tensor(self.settings.lr * learning_rate_scale),
            learning_rate_scale=learning_rate_scale,
            max_grad_norm=max_grad_norm,
            learner_group=self.learner_group,
            learner_only_weights=None if needed_by_actors else weights,
        )
        self.parameter_groups[name] = group
        return group

    def fit_backgrounds(self, observation: Tensors) -> None:
        """Fit the image encoders' backgrounds to the first batch of an untrained network."""
        for module in self.network.modules():
            if isinstance(module, ObservationEncoder):
                module.fit_backgrounds(observation, self.learner_group.all_reduce_mean)

    def update(self, batch: Any) -> UpdateResult:
        """Learn from one batch of the buffer. By default, this takes one step.

        Override it for logic that is not static, and call `take_step` for each gradient step.
        """
        return self.take_step(batch)

    def take_step(self, batch: Any) -> UpdateResult:
        """Count one update, and run `compute_step` on the executor."""
        self.update_count += 1
        self.is_first_update = False
        return self._execute_step(batch)

    def can_fuse_updates(self, count: int) -> bool:
        """Return whether the next `count` updates need nothing between their `compute_step` calls.

        On a GPU the learner then launches them together, and calls `finish_fused_updates`.
        """
        return False

    def finish_fused_updates(self, count: int, last_result: UpdateResult) -> None:
        """Do what `update` would have done after the last of `count` fused steps."""
        self.update_count += count

    @abstractmethod
    def compute_step(self, batch: Any) -> UpdateResult:
        """Compute the loss and update the weights. With `static_step`, see `Executor`."""

    def compute_learning_rate(self, progress: float) -> float:
        """Return the scheduled learning rate. `progress` runs from 0 to 1 over the run."""
        if not self.settings.lr_decay:
            return self.settings.lr
        return self.settings.lr * max(1 - progress, FINAL_LEARNING_RATE_FRACTION)

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the learning rate of every parameter group, times its scale."""
        for group in self.parameter_groups.values():
            group.learning_rate.fill_(learning_rate * group.learning_rate_scale)

    def get_state_tensors(self) -> Tensors:
        """Return every tensor that a checkpoint holds, by stored key. They are not copies.

        A subclass with more state extends the result. It must change that state only in place.
        """
        tensors = {"weights": self.weights.vector}
        for name, group in self.parameter_groups.items():
            prefix = "" if name == MAIN_GROUP else f"group.{name}."
            tensors |= add_prefix(prefix, group.get_state_tensors())
        return tensors


class GradientUpdater(Updater):
    """An updater with the optimizer that the settings name.

    Attributes:
        main_group: The parameters of `get_main_module`.
    """

    settings: GradientSettings

    def __init__(
        self, network: Network, plan: RunPlan, learner_group: LearnerGroup, executor: Executor
    ) -> None:
        super().__init__(network, plan, learner_group, executor)
        self.main_group = self.add_parameter_group(
            MAIN_GROUP,
            self.get_main_module(),
            partial(create_optimizer, self.settings),
            needed_by_actors=True,
            max_grad_norm=self.settings.max_grad_norm,
        )

    def get_main_module(self) -> nn.Module:
        """Return the part of the network that `main_group` trains. By default, all of it."""
        return self.network


@dataclass(frozen=True)
class Algorithm:
    """Names the classes that make up an algorithm. `algorithm.name` may be its import path.

    Attributes:
        network: A `Network` class.
        policy: A `Policy` class.
        updater: An `Updater` class.
        settings: The class of the `algorithm.*` settings, which also declares the buffer type.
            A custom algorithm must give it.
        adder: An `Adder` class. Default: the policy's `default_adder`.
        static_step: Declares that the network, the policy's wrapped functions and the updater's
            `compute_step` follow the rules of `Executor`. They are then recorded, compiled or
            captured as a CUDA graph. Otherwise they run eagerly.
    """

    network: Callable[[Config, EnvironmentSpec], Network]
    policy: type[Policy]
    updater: type[Updater]
    settings: type[AlgorithmSettings] | None = None
    adder: type[Adder] | None = None
    static_step: bool = False

    def create_adder(self, network: Network, plan: RunPlan) -> Adder:
        """Create the adder of one actor."""
        return (self.adder or self.policy.default_adder)(network, plan)

    def create_cpu_executor(self, config: Config, spec: EnvironmentSpec) -> Executor:
        """Return the fastest executor that is safe on a CPU and needs no compiler.

        Recording gains nothing on large images, and a custom encoder may not be static.
        """
        if self.static_step and not config.network.encoder and not spec.compressed_inputs:
            return RecordingExecutor()
        return EagerExecutor()


def load_algorithm(config: Config) -> Algorithm:
    """Import the built-in or custom `Algorithm` that `config.algorithm.name` selects."""
    name = config.algorithm.name
    return import_object(name if ":" in name else config.algorithm.implementation)


def build_network(
    config: Config, spec: EnvironmentSpec, generator: torch.Generator | None = None
) -> Network:
    """Create the algorithm's network on the CPU.

    Args:
        config: The run's settings.
        spec: The environment's spaces.
        generator: Initializes the weights. The default has a constant seed, and is for networks
            whose weights are loaded afterwards.
    """
    network_class = load_algorithm(config).network
    with use_standard_settings(), GeneratorMode(generator or torch.Generator()):
        return network_class(config, spec)


def select_generator(config: Config) -> torch.Generator:
    """Return a new CPU generator or, for custom code that may draw from it, torch's global one."""
    return torch.default_generator if config.has_custom_torch_code else torch.Generator()
