"""The `init` setting, which starts a new run from another run's weights."""

import gymnasium
import pytest

import qfleet
from tests.support.runs import run_training

ENV_ID = "qfleet/Catch-v0"


@pytest.mark.parametrize("preset", ["apex", "ppo"])
def test_train_with_init_keeps_source_policy_and_rejects_other_network_class(tmp_path, preset):
    source = run_training(tmp_path / "source", ENV_ID, preset, steps=100_000, stop__return=1)

    settings = {"init": source, "steps": 600, "algorithm__lr": 1e-6}
    run = run_training(tmp_path / "run", lambda: gymnasium.make(ENV_ID), preset, **settings)

    assert run.eval_return == 1
    expected_value = qfleet.load_policy(source).value(12)
    assert qfleet.load_policy(run).value(12) == pytest.approx(expected_value, rel=0.05)
    with pytest.raises(qfleet.UsageError, match="another kind"):
        run_training(tmp_path / "table", ENV_ID, "q-table", init=source)
