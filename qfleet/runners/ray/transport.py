"""Helpers for the processes that exchange messages over Ray."""

import functools
import socket
import time
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError

from qfleet.runners.ray.messages import ObjectRef, PublishedWeights, WeightsReference
from qfleet_core.data.weights import Weights

# Weights of this size are published by reference, so that each node fetches them only once.
MIN_REFERENCED_WEIGHTS_BYTES = 100_000
# The delay before a caller can ask again for weights whose learner has died.
LOST_WEIGHTS_BACKOFF_SECONDS = 0.2
WEIGHTS_TIMEOUT_SECONDS = 5
NODE_ID_PREFIX_LENGTH = 8


@functools.cache
def get_node_name() -> str:
    """Return this node's host name, followed by the start of its id in Ray."""
    node_id = ray.get_runtime_context().get_node_id()
    return f"{socket.gethostname()}/{node_id[:NODE_ID_PREFIX_LENGTH]}"


def is_call_complete(call: ObjectRef) -> bool:
    """Return whether `ray.get(call)` would return or raise without blocking."""
    completed, _ = ray.wait([call], timeout=0)
    return bool(completed)


def fetch_object(reference: ObjectRef) -> Any:
    """Wait for the object or the call result that `reference` stands for, and return it."""
    return ray.get(reference)


def is_process_failure(error: RayError) -> bool:
    """Return whether a process or its object is gone, as opposed to a method that raised."""
    return not isinstance(error, RayTaskError)


def prepare_weights(weights: Weights) -> PublishedWeights:
    """Return `weights` as they are published: by reference if they are large."""
    if weights.values.nbytes < MIN_REFERENCED_WEIGHTS_BYTES:
        return weights
    return WeightsReference(weights.version, ray.put(weights))


def resolve_weights(published: PublishedWeights | None) -> Weights | None:
    """Return the `published` weights, or None if their learner has died or is unreachable."""
    if not isinstance(published, WeightsReference):
        return published
    try:
        return cast(Weights, ray.get(published.reference, timeout=WEIGHTS_TIMEOUT_SECONDS))
    except RayError as error:
        if not is_process_failure(error):
            raise
        time.sleep(LOST_WEIGHTS_BACKOFF_SECONDS)
        return None
