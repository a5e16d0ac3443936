"""The Ray actor that serves one experience buffer."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from ray.exceptions import RayActorError

from qfleet.runners.messages import Role, WorkerStatus
from qfleet.runners.ray.messages import SyncRequest, SyncResponse, WorkerContext
from qfleet.runners.ray.transport import get_node_name
from qfleet_core.data.buffer import PrioritizedBuffer, create_buffer, sample_buffer
from qfleet_core.data.messages import CachePosition, ExperienceMessage, PriorityUpdate, Sample

HEARTBEAT_INTERVAL_SECONDS = 0.5


class BufferServer:
    """Holds a call open while the buffer refuses it, so that no client polls or sends twice."""

    async def set_up(self, context: WorkerContext) -> None:
        """Create the buffer, and send its first status."""
        self._context = context
        self._buffer = create_buffer(context.plan, context.index)
        self._buffer_changed = asyncio.Condition()
        await self._send_status()

    async def run_heartbeat_loop(self) -> None:
        """Send statuses forever. The pending call tells the driver at once if this process ends."""
        while True:
            # Time alone can release a waiting call, as when a queue's straggler timeout passes.
            async with self._buffer_changed:
                self._buffer_changed.notify_all()
            with suppress(RayActorError):  # The supervisor handles a failed coordinator.
                await self._send_status()
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)

    async def insert(self, message: ExperienceMessage) -> None:
        """Return once the buffer has accepted `message`."""
        async with self._buffer_changed:
            while not self._buffer.insert(message):
                await self._buffer_changed.wait()
            self._buffer_changed.notify_all()

    async def sample(
        self,
        priority_updates: list[PriorityUpdate],
        progress: float,
        cache_position: CachePosition | None,
    ) -> Sample:
        """Apply `priority_updates` from earlier samples, and wait for the next sample."""
        for update in priority_updates:
            cast(PrioritizedBuffer, self._buffer).update_priorities(update)
        async with self._buffer_changed:
            while not (sample := sample_buffer(self._buffer, progress, cache_position)):
                await self._buffer_changed.wait()
            self._buffer_changed.notify_all()
        return sample

    async def apply_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(buffer, *arguments)`. Replay is saved and restored through this."""
        return function(self._buffer, *arguments)

    async def _send_status(self) -> None:
        context = self._context
        status = WorkerStatus(
            Role.BUFFER,
            context.index,
            self._buffer.get_stats() | {"busy_seconds": time.process_time()},
            node=get_node_name(),
            generation=context.generation,
        )
        response: SyncResponse = await context.coordinator.synchronize.remote(SyncRequest(status))
        context.plan.apply_changes(response.changes)
