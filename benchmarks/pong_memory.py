"""The memory that random Pong takes in a replay shard, compared with the plan's estimate.

Usage: python -m benchmarks.pong_memory [STEPS]

The default of a million steps takes 10 to 15 minutes.
"""

import sys

import psutil
from torch import Tensor, nn

from benchmarks.components import prepare_replay_plan
from benchmarks.groups import enforce_time_limit
from qfleet.system.process_setup import configure_torch
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor

DEFAULT_STEP_COUNT = 1_000_000


class SinglePixelEncoder(nn.Module):
    """Replaces the CNN, to save time. An untrained policy acts at random with either."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["image0"][:, :, 0, 0]


def print_memory_use(step_count: int) -> None:
    overrides = {"network.encoder": "benchmarks.pong_memory:SinglePixelEncoder"}
    plan = prepare_replay_plan("atari/apex", overrides, capacity=step_count)
    configure_torch(thread_count=1)
    actor = create_actor(plan)
    shard = ReplayShard(plan, 0)
    actor.collect_segment(0)
    initial_bytes = psutil.Process().memory_info().rss
    while shard.rate_limiter.inserted_count < step_count:
        shard.insert(actor.collect_segment(0))
    growth_bytes = psutil.Process().memory_info().rss - initial_bytes
    print(f"{shard.transition_count:,} transitions")
    print(f"growth of the process: {growth_bytes / 1e6:.0f} MB")
    print(f"counted by the shard: {shard.get_stats()['bytes'] / 1e6:.0f} MB")
    print(f"estimated by the plan: {plan.shard.expected_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    with enforce_time_limit("pong_memory"):
        print_memory_use(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_STEP_COUNT)
