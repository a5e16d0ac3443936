import pytest

from qfleet.storage.backend import StorageBackend


def test_write_json_that_fails_leaves_only_previous_file(tmp_path):
    backend = StorageBackend(tmp_path)
    backend.write_json("summary.json", {"a": 1})
    with pytest.raises(TypeError, match="not JSON serializable"):
        backend.write_json("summary.json", {"a": object()})
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]
    assert backend.read_json("summary.json") == {"a": 1}
