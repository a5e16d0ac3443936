"""Updates per second of 1 to N data-parallel learners: one for each GPU, or 2 on the CPU.

Usage: python -m benchmarks.learners [--list] [GROUP...]

It needs no Ray.
"""

import time
from functools import partial

import torch

from benchmarks.components import (
    collect_messages,
    create_filled_shard,
    learn_from_shard,
    prepare_replay_plan,
)
from benchmarks.groups import Group, run_groups
from benchmarks.tables import print_row
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_learner.learner import Learner
from tests.support.learner_groups import run_in_learner_group

SAMPLE_COUNT = 20
GLOBAL_BATCH_SIZE = 2048
REPLAY_CAPACITY = 50_000
CPU_LEARNER_COUNT = 2
SECONDS_PER_GROUP = 120  # At most 336 updates, of which one core makes 30 a second.


def measure_update_rate(learner_group: LearnerGroup, device_name: str) -> float:
    overrides = {
        "env.id": "CartPole-v1",
        "network.hidden": [512, 512],
        "algorithm.batch_size": GLOBAL_BATCH_SIZE // learner_group.world_size,
        "learner.device": device_name,
        "learner.threads": 1,  # So that each learner adds one core.
    }
    plan = prepare_replay_plan("apex", overrides, REPLAY_CAPACITY)
    shard = create_filled_shard(plan, collect_messages(plan))
    learner = Learner(plan, learner_group=learner_group)
    learner.learn_from_sample(shard.sample(0), 0)
    start_time = time.perf_counter()
    for _ in range(SAMPLE_COUNT):
        learn_from_shard(learner, shard)
    learner.collect_priority_updates()  # It waits for the device.
    return SAMPLE_COUNT * plan.shard.batches_per_sample / (time.perf_counter() - start_time)


def print_update_rate(world_size: int) -> None:
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    rates = run_in_learner_group(world_size, device_type, measure_update_rate)
    print_row(world_size, device_type, f"{rates[0]:,.1f}")


def main() -> None:
    groups = [
        Group(f"learners-{world_size}", SECONDS_PER_GROUP, partial(print_update_rate, world_size))
        for world_size in range(1, (torch.cuda.device_count() or CPU_LEARNER_COUNT) + 1)
    ]
    header = ["Learners", "Device", f"Updates/s of 512×512, batch {GLOBAL_BATCH_SIZE:,}"]
    run_groups(groups, __doc__, header)


if __name__ == "__main__":
    main()
