"""The typed config, and what editors and notebooks see of the package."""

import numpy as np
import pydantic
import pytest

import qfleet
from qfleet.config.flattening import flatten_config
from qfleet.config.loader import load_config
from qfleet.settings import Config, EnvSettings, PPOSettings, StopSettings
from tests.support.runs import read_metric_lines


def test_typed_config_equals_preset_with_overrides():
    config = Config(
        env=EnvSettings(id="CartPole-v1"),
        algorithm=PPOSettings(name="recurrent-ppo", lr=3e-4),
        stop=StopSettings(return_=475),
    )
    config.actors.envs = 4
    overrides = {"env.id": "CartPole-v1", "algorithm.lr": 3e-4, "stop.return": 475}
    expected = load_config("recurrent-ppo", overrides | {"actors.envs": 4, "seed": 2})
    assert flatten_config(load_config(config, {"seed": 2})) == flatten_config(expected)
    assert expected.network.recurrent == "gru"


def test_typed_config_with_invalid_setting_raises():
    with pytest.raises(pydantic.ValidationError, match="learning_rate"):
        PPOSettings(name="ppo", learning_rate=1)
    config = Config(env=EnvSettings(id="CartPole-v1"), algorithm=PPOSettings(name="ppo"))
    config.replay.capacity = 5
    with pytest.raises(qfleet.UsageError, match="ppo uses no replay"):
        qfleet.train(config)


def test_run_of_typed_config_gives_columns_and_escaped_html(tmp_path):
    algorithm = PPOSettings(name="ppo", rollout=512)
    config = Config(env=EnvSettings(id="CartPole-v1"), algorithm=algorithm, steps=2048)
    overrides = {"runner": "local", "eval.every": 512, "eval.episodes": 2}
    run = qfleet.train(config, overrides, tmp_path / "<b>", quiet=True)
    lines = read_metric_lines(run)
    with (run.path / "metrics.jsonl").open("ab") as file:
        file.write(b'{"env_st\0\0\n')  # A corrupt line is skipped.
    columns = run.read_metrics()
    assert columns["env_steps"].tolist() == [line["env_steps"] for line in lines]
    expected = [line.get("eval_return", np.nan) for line in lines]
    np.testing.assert_array_equal(columns["eval_return"], expected)
    page = run._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<polyline" in page


def test_dir_lists_exactly_the_names_that_can_be_imported():
    assert {"train", "evaluate", "Callback", "settings"} < set(dir(qfleet))
    assert all(getattr(qfleet, name) for name in dir(qfleet))


@pytest.mark.parametrize(
    ("preset", "key", "expected"),
    [
        ("ppo", "learning_rate", "algorithm.lr"),
        ("ppo", "algorithm.learning_rate", "algorithm.lr"),
        ("ppo", "n_steps", "algorithm.rollout"),
        ("dqn", "n_steps", "algorithm.n_step"),
        ("dqn", "total_timesteps", "steps"),
    ],
)
def test_stable_baselines_name_suggests_its_setting(preset, key, expected):
    with pytest.raises(qfleet.UsageError, match=f"Did you mean {expected}\\?"):
        load_config(preset, {"env.id": "CartPole-v1", key: 1})
