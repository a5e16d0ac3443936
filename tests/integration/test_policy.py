"""`qfleet.load_policy` on runs that were just trained."""

import subprocess
import sys

import numpy as np
import pytest

import qfleet
from tests.support.business_tasks import Boiler
from tests.support.runs import ROOT, run_training

LOADING_PROGRAM = """
import pickle, sys, qfleet
import torch
pickle.load = pickle.loads = pickle.Unpickler = torch.load = None
print(qfleet.load_policy({path!r}).act({observation}))
assert not {{"ray", "redis", "gymnasium", "tests"}} & set(sys.modules)
"""


def test_run_from_other_hardware_loads_without_ray_environment_or_pickle_and_resumes(tmp_path):
    settings = {"preset": "apex", "env": Boiler, "actors__envs": 2}
    run = run_training(tmp_path, steps=2000, actors__count=8, **settings)
    config_path = tmp_path / "config.yaml"
    config_text = config_path.read_text()
    assert "device: auto" in config_text
    config_path.write_text(config_text.replace("device: auto", "device: cuda:3"))
    observation = {"mode": 1, "sensors": {"pressure": 101_325, "leak": [0]}}

    program = LOADING_PROGRAM.format(path=str(tmp_path), observation=observation)
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)

    assert int(output) == qfleet.load_policy(run).act(observation)
    assert run_training(tmp_path, steps=4000, actors__count=2, **settings).updates > run.updates


@pytest.fixture(scope="module")
def frozen_lake_policy(tmp_path_factory):
    run = run_training(tmp_path_factory.mktemp("run"), "FrozenLake-v1", steps=600)
    return qfleet.load_policy(run)


def test_act_with_one_legal_action_returns_it(frozen_lake_policy):
    assert [frozen_lake_policy.act(0, mask) for mask in np.eye(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [
        (16, None, "observation is outside its space"),
        (-1, None, "observation is outside its space"),
        (0, [0] * 4, "the action mask allows no action"),
        (0, [1] * 3, r"the action mask has shape \(3,\), not \(4,\)"),
    ],
)
def test_act_with_invalid_input_raises_value_error(frozen_lake_policy, observation, mask, message):
    with pytest.raises(ValueError, match=message):
        frozen_lake_policy.act(observation, mask)
