"""Data-parallel learners over torch.distributed: NCCL between GPUs, gloo between CPUs."""

import os
import socket
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, distributed

from qfleet_core.optim.learner_group import LearnerGroup

COLLECTIVE_TIMEOUT = timedelta(minutes=2)

# A host and a port.
type Address = tuple[str, int]


def _all_reduce_mean(tensor: Tensor) -> None:
    distributed.all_reduce(tensor)
    tensor.div_(distributed.get_world_size())


# As a torch operator, the all-reduce can be recorded, compiled and captured with the step.
_library = torch.library.Library("qfleet", "DEF")
_library.define("all_reduce_mean_(Tensor(a!) tensor) -> ()")
_library.impl("all_reduce_mean_", _all_reduce_mean, "CompositeExplicitAutograd")
torch.library.register_fake("qfleet::all_reduce_mean_", lambda tensor: None, lib=_library)


def create_rendezvous_store(host: str) -> tuple[distributed.TCPStore, Address]:
    """Start the store through which learners find each other. Return it and its address.

    It listens only on `host`, whereas torch's own socket would listen on every interface. Keep a
    reference to the store for as long as the group is in use.
    """
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        host,
        port,
        is_master=True,
        timeout=COLLECTIVE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, (host, port)


def find_interface_to(address: Address) -> str:
    """Return the name of the network interface through which this host reaches `address`."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # It only looks up the route, and sends nothing.
        own_host = probe.getsockname()[0]
    return next(
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.address == own_host for entry in entries)
    )


class DistributedLearnerGroup(LearnerGroup):
    """One member of a group of learners. The constructor blocks until all of them have joined.

    Args:
        rank: This learner's index.
        world_size: The number of learners.
        address: The address that `create_rendezvous_store` returned.
        device: The device of the tensors to exchange.
    """

    def __init__(self, rank: int, world_size: int, address: Address, device: torch.device) -> None:
        self.rank = rank
        self.world_size = world_size
        host, port = address
        # By default gloo binds the host name's address, which on Debian is 127.0.1.1.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, find_interface_to(address))
        distributed.init_process_group(
            backend="nccl" if device.type == "cuda" else "gloo",
            timeout=COLLECTIVE_TIMEOUT,
            world_size=world_size,
            rank=rank,
            store=distributed.TCPStore(host, port, timeout=COLLECTIVE_TIMEOUT),
        )
        self._cpu_group: Any = distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` in place by its mean over all learners, and return it."""
        torch.ops.qfleet.all_reduce_mean_(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every learner's `tensor`, concatenated along the first axis in rank order."""
        tensors = [torch.empty_like(tensor) for _ in range(self.world_size)]
        distributed.all_gather(tensors, tensor.contiguous())
        return torch.cat(tensors)

    def all_gather_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Return every learner's float64 vector `numbers` as rows, without waiting for a GPU."""
        rows = torch.empty((self.world_size, len(numbers)), dtype=torch.float64)
        distributed.all_gather(list(rows), torch.from_numpy(numbers), self._cpu_group)
        return rows.numpy()

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every learner's picklable `value`, in rank order."""
        values = [value] * self.world_size
        distributed.all_gather_object(values, value, self._cpu_group)
        return values
