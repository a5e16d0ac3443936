import json

import numpy as np
import pytest

from qfleet.control.file_channel import FileChannel
from qfleet.storage.run_directory import get_run_directory
from qfleet_core.data.weights import ManifestEntry, Weights
from tests.support.runs import read_json
from tests.support.saved_state import read_archive


@pytest.fixture
def channel(tmp_path):
    return FileChannel(get_run_directory(tmp_path))


def test_publish_status_with_weights_writes_literal_keys_that_load_back(tmp_path, channel):
    manifest = (ManifestEntry("head.bias", (2,)),)
    channel.publish_status({"status": "running"}, Weights(7, np.float32([0.5, 1.5]), manifest))

    assert read_json(tmp_path / "status.json") == {"status": "running"}
    arrays = read_archive(tmp_path / "latest.npz")
    assert arrays.keys() == {"version", "values", "manifest"}
    assert arrays["version"] == 7
    assert arrays["values"].tolist() == [0.5, 1.5]
    assert json.loads(arrays["manifest"].tobytes()) == [{"name": "head.bias", "shape": [2]}]
    assert channel.read_weights().manifest == manifest


def test_read_weights_without_manifest_returns_empty_manifest(tmp_path, channel):
    np.savez(tmp_path / "latest.npz", version=7, values=np.float32([0.5]))
    weights = channel.read_weights()
    assert weights.version == 7
    assert weights.values.tolist() == [0.5]
    assert weights.manifest == ()


def test_send_command_writes_json_file_in_orders_directory(tmp_path, channel):
    channel.send_command({"stop": True})
    assert [read_json(path) for path in tmp_path.glob("orders/*.json")] == [{"stop": True}]
