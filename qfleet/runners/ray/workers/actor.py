"""The Ray actor that runs an `Actor` and sends its experience to the buffers."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from qfleet.runners.messages import Role
from qfleet.runners.ray.messages import Command
from qfleet.runners.ray.workers.base import EnvWorker
from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_core.data.messages import ExperienceMessage, Stats
from qfleet_core.errors import Interrupted
from qfleet_core.run_plan import RandomStream

if TYPE_CHECKING:
    from qfleet_actors.actor import Actor

BLOCKED_HEARTBEAT_INTERVAL_SECONDS = 0.2
# Within this many segments per actor of `steps`, an actor waits for the current step count after
# each segment. With an older count, the run would overshoot.
FINAL_SEGMENT_COUNT = 8


class ActorWorker(EnvWorker):
    """Collects segments continuously. It waits only for weights or for a buffer."""

    role = Role.ACTOR
    globals_stream = RandomStream.ACTOR_GLOBALS
    interrupting_commands = (Command.STOP, Command.CLOSE)
    heartbeat_fetches_weights = True

    def __init__(self) -> None:
        self._actor: Actor | None = None

    def collect_experience(self) -> None:
        """Collect until `steps` is reached, or the run no longer needs an actor of this index."""
        try:
            with suppress(Interrupted):
                if self._actor:  # It is None if a command interrupted `set_up`.
                    self._run_collection_loop(self._actor)
                self._synchronize(blocking=True)
        finally:
            self.close_envs()

    @property
    def _device_name(self) -> str:
        return self._plan.get_actor_device(self._index)

    def _open_envs(self, recovery_policy: RecoveryPolicy, **options: Any) -> None:
        from qfleet_actors.actor import Actor

        self._actor = Actor(self._plan, self._index, recovery_policy)
        self._env_cleanup.callback(self._actor.close)
        self._next_buffer_index = self._index

    def _get_stats(self) -> Stats:
        if not self._actor:
            return {"env_steps": 0, "episodes": 0, "version": -1}
        return self._actor.get_stats()

    @property
    def _should_collect(self) -> bool:
        return (
            self._command is Command.RUN
            and self._env_steps < self._plan.config.steps
            and self._index < self._plan.actor_count
        )

    # The annotation is quoted because Ray evaluates the signature of every method.
    def _run_collection_loop(self, actor: "Actor") -> None:  # noqa: UP037
        plan = self._plan
        final_steps = FINAL_SEGMENT_COUNT * plan.env_count * plan.segment_length
        buffers_version = self._buffer_client.directory.version
        while self._should_collect:
            if self._weights and self._weights.version > actor.weights_version:
                actor.load_weights(self._weights)
            if buffers_version != self._buffer_client.directory.version:
                buffers_version = self._buffer_client.directory.version
                actor.allow_weight_reuse()
            was_blocked = False
            if actor.can_collect:
                start_time = time.monotonic()
                message = actor.collect_segment(self._env_steps)
                self._busy_seconds += time.monotonic() - start_time
                was_blocked = self._send_experience(message)
            has_new_weights = self._weights and self._weights.version > actor.weights_version
            needs_weights = not (actor.can_collect or has_new_weights)
            is_near_end = self._env_steps >= plan.config.steps - final_steps
            self._synchronize(
                blocking=was_blocked or needs_weights or is_near_end,
                fetch_weights=True,
                long_poll=needs_weights,
            )

    def _send_experience(self, message: ExperienceMessage) -> bool:
        """Send `message` to the next free buffer in turn. Return whether it had to wait."""
        was_blocked = False
        while self._command in (Command.RUN, Command.DRAIN):
            index = self._buffer_client.try_insert(message, self._next_buffer_index)
            if index is not None:
                self._next_buffer_index = index + 1
                break
            was_blocked = True
            self._buffer_client.wait_for_result(BLOCKED_HEARTBEAT_INTERVAL_SECONDS)
            if self._seconds_since_sync > BLOCKED_HEARTBEAT_INTERVAL_SECONDS:
                self._synchronize(blocking=True)
        return was_blocked
