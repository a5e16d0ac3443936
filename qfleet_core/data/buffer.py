"""The interface of the experience buffers between actors and learners."""

from typing import Protocol, cast

from qfleet_core.data.messages import (
    CachePosition,
    ExperienceMessage,
    PriorityUpdate,
    Sample,
    Stats,
)
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.imports import import_object


class ExperienceBuffer(Protocol):
    """A replay shard or an on-policy queue. No method blocks."""

    def insert(self, message: ExperienceMessage) -> bool:
        """Add an actor's experience. Return False if the caller must try again later."""
        ...

    def sample(self, progress: float) -> Sample | None:
        """Return a sample, or None if none is ready. `progress` runs from 0 to 1 over the run."""
        ...

    def get_stats(self) -> Stats:
        """Return the buffer's metrics."""
        ...


class PrioritizedBuffer(ExperienceBuffer, Protocol):
    """A buffer whose samples have `keys`."""

    def sample(self, progress: float, cache_position: CachePosition | None = None) -> Sample | None:
        """Return a sample, with what a frame cache at `cache_position` lacks."""
        ...

    def update_priorities(self, update: PriorityUpdate) -> None:
        """Set the priorities of sampled transitions that the buffer still holds."""
        ...


def create_buffer(plan: RunPlan, index: int) -> ExperienceBuffer:
    """Create buffer number `index`, of the type that the plan's algorithm declares."""
    return import_object(plan.buffer_type.implementation)(plan, index)


def sample_buffer(
    buffer: ExperienceBuffer, progress: float, cache_position: CachePosition | None
) -> Sample | None:
    """Return `buffer.sample`. Only a replay shard is ever given a `cache_position`."""
    if cache_position:
        return cast(PrioritizedBuffer, buffer).sample(progress, cache_position)
    return buffer.sample(progress)
