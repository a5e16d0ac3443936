"""The control plane: the newest weights, each worker's status, and the supervisor's command."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from qfleet.config.flattening import FlatConfig
from qfleet.runners.messages import Role, WorkerStatus
from qfleet.runners.ray.messages import (
    HEARTBEAT_AGE_STAT,
    BufferDirectory,
    Command,
    PublishedWeights,
    RunOverview,
    SyncRequest,
    SyncResponse,
)
from qfleet_core.run_plan import EnvCall

LONG_POLL_TIMEOUT_SECONDS = 0.5


class CoordinatorState:
    """The coordinator's data. No method blocks.

    Attributes:
        env_steps: The steps of all actors, including those that have been replaced.
        command: The supervisor's latest command.
        weights: The newest published weights.
        changes: The settings that were changed during the run, by dotted key.
        buffers: The buffer servers that accept calls.
        env_calls: The driver's `RunPlan.env_calls`, as of its last addition.
    """

    def __init__(self, env_steps: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.env_steps = env_steps
        self.command = Command.RUN
        self.weights: PublishedWeights | None = None
        self.changes: FlatConfig = {}
        self.buffers = BufferDirectory()
        self.env_calls: tuple[EnvCall, ...] = ()
        self._clock = clock
        self._statuses: dict[tuple[Role, int], WorkerStatus] = {}
        self._heartbeat_times: dict[tuple[Role, int], float] = {}
        self._failure_statuses: list[WorkerStatus] = []

    def publish_weights(self, weights: PublishedWeights) -> None:
        """Keep `weights`, unless a newer version has already been published."""
        if not self._has_newer_weights(weights.version):
            self.weights = weights

    def record_status(self, status: WorkerStatus) -> None:
        """Keep `status` and count its new steps, unless its sender has already been replaced."""
        key = (status.role, status.index)
        previous = self._statuses.get(key)
        if previous and previous.generation > status.generation:
            return
        if status.env_failures:
            self._failure_statuses.append(status)
        if status.role is Role.ACTOR:
            self.env_steps += int(status.stats["env_steps"])
            if previous and previous.generation == status.generation:
                self.env_steps -= int(previous.stats["env_steps"])
        self._statuses[key] = status
        self._heartbeat_times[key] = self._clock()

    def record_heartbeat(self, role: Role, index: int, generation: int) -> None:
        """Record that a process is alive, unless it has been replaced."""
        status = self._statuses.get((role, index))
        if status and status.generation == generation:
            self._heartbeat_times[role, index] = self._clock()

    def has_update_for(self, request: SyncRequest) -> bool:
        """Return whether a long poll with `request` should end now."""
        return (
            self.command is not Command.RUN
            or self._has_newer_weights(request.known_weights_version)
            or self._has_other_buffers(request.known_buffers_version)
        )

    def create_response(self, request: SyncRequest) -> SyncResponse:
        """Return the response. It has weights and buffers only if the sender lacks them."""
        sends_weights = self._has_newer_weights(request.known_weights_version)
        sends_buffers = self._has_other_buffers(request.known_buffers_version)
        return SyncResponse(
            env_steps=self.env_steps,
            command=self.command,
            changes=self.changes,
            weights=self.weights if sends_weights else None,
            buffers=self.buffers if sends_buffers else None,
            new_env_calls=self.env_calls[request.known_env_call_count :],
        )

    def collect_overview(self) -> RunOverview:
        """Return the overview. Each environment failure appears in only one overview."""
        now = self._clock()
        statuses = []
        for key, status in sorted(self._statuses.items()):
            heartbeat_age = {HEARTBEAT_AGE_STAT: now - self._heartbeat_times[key]}
            statuses.append(replace(status, stats=status.stats | heartbeat_age))
        overview = RunOverview(self.env_steps, statuses, self._failure_statuses)
        self._failure_statuses = []
        return overview

    def _has_newer_weights(self, version: int | None) -> bool:
        return version is not None and self.weights is not None and self.weights.version > version

    def _has_other_buffers(self, version: int | None) -> bool:
        return version is not None and version != self.buffers.version


class Coordinator:
    """The Ray actor that serves a `CoordinatorState`, which starts at `env_steps`."""

    def __init__(self, env_steps: int) -> None:
        self._state = CoordinatorState(env_steps)
        self._state_changed = asyncio.Condition()

    async def set_up(self, command: Command, changes: FlatConfig) -> None:
        """Take over the `command` and the `changes` that the run has so far."""
        await self.set_changes(changes)
        await self.set_command(command)

    async def synchronize(self, request: SyncRequest) -> SyncResponse:
        """Record a worker's status and weights, and return what it needs to continue."""
        state = self._state
        state.record_status(request.status)
        if request.new_weights:
            state.publish_weights(request.new_weights)
            await self._notify_long_polls()
        if request.long_poll:
            with suppress(TimeoutError):
                async with asyncio.timeout(LONG_POLL_TIMEOUT_SECONDS), self._state_changed:
                    await self._state_changed.wait_for(lambda: state.has_update_for(request))
        return state.create_response(request)

    async def record_heartbeat(self, role: Role, index: int, generation: int) -> None:
        """Record that a worker that is too busy to send its status is alive."""
        self._state.record_heartbeat(role, index, generation)

    async def set_command(self, command: Command) -> None:
        """Send `command` to every worker, with its next response."""
        self._state.command = command
        await self._notify_long_polls()

    async def set_changes(self, changes: FlatConfig) -> None:
        """Replace the settings that were changed during the run."""
        self._state.changes = changes

    async def set_env_calls(self, calls: tuple[EnvCall, ...]) -> None:
        """Take all calls of the training environments so far, unless later ones arrived first."""
        self._state.env_calls = max(self._state.env_calls, calls, key=len)

    async def set_buffers(self, buffers: BufferDirectory) -> None:
        """Replace the directory of buffer servers."""
        self._state.buffers = buffers
        await self._notify_long_polls()

    async def get_weights(self) -> PublishedWeights | None:
        """Return the newest weights, if any were published."""
        return self._state.weights

    async def get_weights_version(self) -> int:
        """Return the version of the newest weights, or -1 if none were published."""
        return self._state.weights.version if self._state.weights else -1

    async def collect_overview(self) -> RunOverview:
        """Return the step count, the statuses and the new environment failures."""
        return self._state.collect_overview()

    async def _notify_long_polls(self) -> None:
        async with self._state_changed:
            self._state_changed.notify_all()
