"""Runs a function in every member of a data-parallel learner group, without Ray."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_learner.devices import select_device
from qfleet_learner.distributed import DistributedLearnerGroup, create_rendezvous_store


def run_in_learner_group(world_size, device_type, function, *arguments):
    """Return `function(learner_group, device_name, *arguments)` from `world_size` processes."""
    _store, address = create_rendezvous_store("127.0.0.1")
    with ProcessPoolExecutor(world_size, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(_run_member, rank, world_size, address, device_type, function, arguments)
            for rank in range(world_size)
        ]
        return [future.result() for future in futures]


def _run_member(rank, world_size, address, device_type, function, arguments):
    device_name = f"cuda:{rank}" if device_type == "cuda" else device_type
    learner_group = LearnerGroup()
    if world_size > 1:
        device = select_device(device_name)
        learner_group = DistributedLearnerGroup(rank, world_size, address, device)
    return function(learner_group, device_name, *arguments)
