"""What actors, learners and the evaluator share: process setup and the call to the coordinator."""

import os
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import Any, ClassVar

import ray

from qfleet.config.flattening import FlatConfig
from qfleet.runners.messages import Role, WorkerStatus
from qfleet.runners.ray.buffer_client import BufferClient
from qfleet.runners.ray.messages import (
    Command,
    ObjectRef,
    PublishedWeights,
    SyncRequest,
    SyncResponse,
    WorkerContext,
)
from qfleet.runners.ray.transport import (
    fetch_object,
    get_node_name,
    is_call_complete,
    resolve_weights,
)
from qfleet.system.process_cleanup import kill_children_on_exit
from qfleet.system.process_setup import claim_process, configure_torch, has_usable_gpu
from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_core.credentials import register_credential
from qfleet_core.data.messages import Stats
from qfleet_core.data.weights import Weights
from qfleet_core.errors import Interrupted
from qfleet_core.run_plan import RandomStream
from qfleet_core.utils.global_rng import seed_global_generators

ENV_HEARTBEAT_INTERVAL_SECONDS = 0.5


class Worker(ABC):
    """A Ray actor that runs one component. It has at most one pending call to the coordinator.

    The driver imports these classes, so their modules import torch only inside methods.

    Attributes:
        role: The role in its statuses.
        globals_stream: Seeds the global generators of its process.
    """

    role: ClassVar[Role]
    globals_stream: ClassVar[RandomStream]

    def set_up(self, context: WorkerContext, **options: Any) -> None:
        """Configure the process, and create the component with `options`.

        This is not the constructor, because Ray reports a constructor's exception only as a death.
        """
        self._context = context
        self._plan = context.plan
        self._index = context.index
        self._busy_seconds = 0.0
        self._env_failures: list[str] = []
        self._sync_call: ObjectRef | None = None
        self._last_sync_time = time.monotonic()
        # The coordinator's responses update these.
        self._env_steps = context.plan.start.env_steps
        self._command = Command.RUN
        self._weights: Weights | None = None
        self._buffer_client = BufferClient()

        if context.home_directory:
            os.environ["HOME"] = context.home_directory
        if ray.get_gpu_ids():  # Ray has selected a GPU, and hidden the others.
            self._plan.actor_device = self._plan.actor_device.partition(":")[0]
            learner_settings = self._plan.config.learner
            learner_settings.device = learner_settings.device.partition(":")[0]
        claim_process()
        stored_arguments = self._plan.config.stored_arguments
        for credential in stored_arguments.credentials if stored_arguments else ():
            register_credential(credential)
        self._configure_torch()
        seed_global_generators(self._plan.create_rng(self.globals_stream, self._index))
        self._create_component(**options)

    def get_node_id(self) -> str:
        """Return the id of this process's node. It can be called before `set_up`."""
        return ray.get_runtime_context().get_node_id()

    @abstractmethod
    def _configure_torch(self) -> None:
        """Set the variables that torch reads on import, and then its thread count."""

    @abstractmethod
    def _create_component(self, **options: Any) -> None:
        """Create the actor, evaluator or learner."""

    def _get_stats(self) -> Stats:
        return {}

    def _receive_changes(self, changes: FlatConfig) -> None:
        self._plan.apply_changes(changes)

    @property
    def _seconds_since_sync(self) -> float:
        return time.monotonic() - self._last_sync_time

    def _is_sync_pending(self) -> bool:
        return self._sync_call is not None and not is_call_complete(self._sync_call)

    def _synchronize(
        self,
        *,
        blocking: bool,
        fetch_weights: bool = False,
        long_poll: bool = False,
        new_weights: PublishedWeights | None = None,
    ) -> None:
        """Read the response to the previous `SyncRequest`, and send the next one.

        Args:
            blocking: Wait for the new response too. Otherwise never wait: do nothing while the
                previous call is pending.
            fetch_weights: Ask for weights that are newer than this worker's.
            long_poll: Let the coordinator delay its response until it has such weights.
            new_weights: Weights to publish.
        """
        if not blocking and self._is_sync_pending():
            return
        previous_weights = self._weights
        self._read_response()
        known_version = self._weights.version if self._weights else -1
        request = SyncRequest(
            status=self._collect_status(),
            new_weights=new_weights,
            known_weights_version=known_version if fetch_weights else None,
            known_buffers_version=self._buffer_client.directory.version,
            # The previous response may have brought the weights that the caller is waiting for.
            long_poll=long_poll and self._weights is previous_weights,
            known_env_call_count=len(self._plan.env_calls),
        )
        self._sync_call = self._context.coordinator.synchronize.remote(request)
        self._last_sync_time = time.monotonic()
        if blocking:
            self._read_response()

    def _collect_status(self) -> WorkerStatus:
        env_failures = self._env_failures
        self._env_failures = []
        return WorkerStatus(
            self.role,
            self._index,
            self._get_stats() | {"busy_seconds": self._busy_seconds},
            node=get_node_name(),
            generation=self._context.generation,
            env_failures=env_failures,
        )

    def _read_response(self) -> None:
        if self._sync_call is None:
            return
        response: SyncResponse = fetch_object(self._sync_call)
        self._sync_call = None
        self._env_steps = response.env_steps
        self._command = response.command
        self._receive_changes(response.changes)
        self._plan.env_calls += response.new_env_calls
        if response.buffers:
            self._buffer_client.update_directory(response.buffers)
        self._weights = resolve_weights(response.weights) or self._weights


class EnvWorker(Worker):
    """A worker with environments.

    It also sends heartbeats between their steps, so that only a hung environment stops them.

    Attributes:
        interrupting_commands: The commands that abort its work at the next heartbeat.
        heartbeat_fetches_weights: Whether a heartbeat asks for newer weights.
    """

    interrupting_commands: tuple[Command, ...]
    heartbeat_fetches_weights: ClassVar[bool]

    def close_envs(self) -> None:
        """Close the environments. It is idempotent."""
        self._env_cleanup.close()

    @property
    @abstractmethod
    def _device_name(self) -> str:
        """The device on which it runs the network."""

    @abstractmethod
    def _open_envs(self, recovery_policy: RecoveryPolicy, **options: Any) -> None:
        """Create the component, and register its `close` method with `_env_cleanup`."""

    def _configure_torch(self) -> None:
        if self._device_name == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif self._plan.config.actors.device == "auto" and not has_usable_gpu():
            self._plan.actor_device = "cpu"
        configure_torch(thread_count=1)

    def _create_component(self, **options: Any) -> None:
        self._env_cleanup = ExitStack()
        self._process_scope = ExitStack()  # It stays open for as long as this process lives.
        self._process_scope.enter_context(kill_children_on_exit())
        self._synchronize(blocking=True)
        with suppress(Interrupted):
            self._open_envs(RecoveryPolicy(self._send_heartbeat, self._record_failure), **options)

    def _record_failure(self, cause: str) -> None:
        self._env_failures.append(cause)

    def _send_heartbeat(self) -> None:
        if self._seconds_since_sync > ENV_HEARTBEAT_INTERVAL_SECONDS:
            self._synchronize(blocking=True, fetch_weights=self.heartbeat_fetches_weights)
            if self._command in self.interrupting_commands:
                raise Interrupted
