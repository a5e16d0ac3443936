import json

import numpy as np
import pytest

from qfleet_core.data.weights import ManifestEntry, Weights
from tests.support.stored_files import STORED_RUN_NAMES, read_stored_arrays


def test_weights_in_stored_form_have_version_values_and_manifest():
    manifest = (ManifestEntry("layer.weight", (1, 2)), ManifestEntry("scale", ()))
    arrays = Weights(7, np.float32([1, 2, 3]), manifest).to_arrays()
    assert arrays.keys() == {"version", "values", "manifest"}
    assert arrays["version"] == 7
    assert arrays["values"].tolist() == [1, 2, 3]
    assert json.loads(arrays["manifest"].tobytes()) == [
        {"name": "layer.weight", "shape": [1, 2]},
        {"name": "scale", "shape": []},
    ]
    assert Weights.from_arrays(arrays).manifest == manifest


@pytest.mark.parametrize("run_name", STORED_RUN_NAMES)
def test_weights_of_stored_run_load_without_manifest_and_are_written_back(run_name):
    stored = read_stored_arrays(run_name, "best.npz")
    assert stored.keys() == {"version", "values", "eval_return"}
    weights = Weights.from_arrays(stored)
    assert weights.manifest == ()
    arrays = weights.to_arrays()
    for key in ("version", "values"):
        np.testing.assert_array_equal(arrays[key], stored[key], strict=True)
