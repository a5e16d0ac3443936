import json

import numpy as np

import qfleet
from tests.support.components import create_plan
from tests.support.runs import run_training
from tests.support.stored_files import read_final_weights

CATCH_PIXELS = {
    "env": "qfleet/Catch-v0",
    "env__kwargs": {"observation": "pixels"},
    "replay__ratio": 1,
}


def test_train_with_frame_compression_gives_the_weights_of_raw_frames(tmp_path, monkeypatch):
    settings = CATCH_PIXELS | {
        "env__resize": [32, 32],
        "env__stack": 4,
        "algorithm__batch_size": 32,
        "replay__capacity": 1200,
        "steps": 2500,
        "learner__threads": 1,
    }
    assert create_plan(**settings).spec.compressed_inputs == ["image0"]
    compressed_run = run_training(tmp_path / "compressed", **settings)
    monkeypatch.setattr("qfleet_core.specs.MIN_COMPRESSED_FRAME_BYTES", 10**9)
    assert create_plan(**settings).spec.compressed_inputs == []
    raw_run = run_training(tmp_path / "raw", **settings)
    np.testing.assert_array_equal(read_final_weights(compressed_run), read_final_weights(raw_run))


def test_run_stored_without_pad_setting_loads_and_resumes_unpadded(tmp_path):
    settings = CATCH_PIXELS | {"env__resize": [21, 21]}
    run_training(tmp_path, steps=600, network__pad=False, **settings)
    config_path = tmp_path / "config.yaml"
    text = config_path.read_text()
    assert "  pad: false\n" in text
    config_path.write_text(text.replace("  pad: false\n", ""))
    run_path = tmp_path / "run.json"
    run_path.write_text(json.dumps(json.loads(run_path.read_text()) | {"format": 1}))
    assert qfleet.load_policy(tmp_path).act(np.zeros((10, 5, 1), np.uint8)) in range(3)
    assert run_training(tmp_path, steps=1500, **settings).env_steps >= 1500
    assert "  pad: false\n" in config_path.read_text()
