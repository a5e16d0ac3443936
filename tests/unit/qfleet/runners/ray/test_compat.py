"""The private parts of Ray that qfleet relies on still exist, and are restored after use."""

from ray._private import node, ray_constants

from qfleet.runners.ray import compat


def test_restrict_to_loopback_after_ray_was_imported_overrides_and_restores_flag(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with compat.restrict_to_loopback():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
    assert ray_constants.ENABLE_RAY_CLUSTER is True


def test_skip_unused_services_within_context_sets_empty_url_and_then_restores_method():
    original_method = node.Node.start_api_server
    head_node = object.__new__(node.Node)
    with compat.skip_unused_services():
        head_node.start_api_server(include_dashboard=False, raise_on_failure=False)
    assert head_node.webui_url == ""
    assert node.Node.start_api_server is original_method
