"""Recording actors, evaluators and learners must not change a seeded run."""

import numpy as np
import pytest

from qfleet_core.acceleration.executors import RecordingExecutor
from qfleet_core.algorithm_settings import ALGORITHMS
from tests.support.runs import run_training
from tests.support.stored_files import read_final_weights

CASES = [
    *(
        {"preset": name, "env": "Taxi-v4" if "discrete" in settings.action_kinds else "Pendulum-v1"}
        for name, settings in ALGORITHMS.items()
    ),
    {"env": "qfleet/Catch-v0", "env__kwargs": {"observation": "pixels"}, "env__stack": 2},
    {"algorithm__distribution": "quantile"},
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_train_with_recording_gives_the_weights_of_eager_execution(tmp_path, monkeypatch, case):
    settings = case | {"steps": 2200, "eval__max_steps": 20, "learner__device": "cpu"}
    recorded_run = run_training(tmp_path / "recorded", **settings)
    unwrapped_names = []

    def skip_recording(executor, function):
        unwrapped_names.append(function.__name__)
        return function

    monkeypatch.setattr(RecordingExecutor, "wrap_function", skip_recording)
    eager_run = run_training(tmp_path / "eager", **settings)
    assert {"compute_step", "select_greedy_action"} < set(unwrapped_names)
    assert recorded_run.updates > 0
    assert recorded_run.eval_return == eager_run.eval_return
    np.testing.assert_array_equal(read_final_weights(recorded_run), read_final_weights(eager_run))
