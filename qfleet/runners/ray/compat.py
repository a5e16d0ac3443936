"""Every use of Ray's private API. Tested with Ray 2.61: check each one when upgrading Ray."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import node, ray_constants
from ray.experimental import internal_kv


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make Ray use 127.0.0.1 as this node's address.

    Ray reads `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` on import, so the variable alone has no effect
    if the user's program has already imported Ray.
    """
    with _replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def skip_unused_services() -> Iterator[None]:
    """Keep `ray.init` from starting the API server and the autoscaler's monitor.

    qfleet uses neither, and each makes a short run over 10% longer. Ray starts the server even with
    `include_dashboard=False`, and waits a second for the monitor at shutdown.
    """

    def set_empty_url(head_node: node.Node, **options: Any) -> None:
        head_node._webui_url = ""

    with (
        _replace_attribute(node.Node, "start_api_server", set_empty_url),
        _replace_attribute(node.Node, "start_monitor", lambda head_node: None),
    ):
        yield


def has_pending_nodes(gcs_address: str) -> bool:
    """Return whether the cluster's autoscaler is starting a node."""
    from ray.autoscaler.v2.sdk import get_cluster_status  # It is slow to import.

    # Version 1 of the autoscaler reports in the key-value store, and version 2 to the head.
    stored = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    report = json.loads(stored or "{}").get("autoscaler_report") or {}
    if report.get("pending_launches") or report.get("pending_nodes"):
        return True
    status = get_cluster_status(gcs_address)
    return bool(status.pending_launches or status.pending_nodes)


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # It raises if a new version of Ray has removed the name.
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
