"""A custom algorithm that was written for commit 51d11bb must keep working without a change."""

import shutil

import numpy as np

from qfleet.storage.run_directory import open_run_directory
from tests.support.runs import ROOT, STORED_DIRECTORY, run_cli

# Modules of the user whose names were once those of qfleet's own packages. Each is really used.
USER_MODULES = {
    "replay_server.py": 'ENV_ID = "CartPole-v1"\n',
    "actors.py": """
import gymnasium
from replay_server import ENV_ID

def create_env():
    return gymnasium.make(ENV_ID)
""",
    "learner.py": """
from own_algorithm import Algorithm, QNetwork, QPolicy, QUpdater, SoftSettings

WithoutOverride = Algorithm(QNetwork, QPolicy, QUpdater, SoftSettings)
""",
}
SETTINGS = [
    "env.id=actors:create_env",
    "algorithm.temperature=0.02",
    "runner=local",
    "steps=3000",
    "eval.episodes=1",
    "metrics.port=null",
]


def train_through_cli(working_directory, algorithm_name):
    """Return the final weights of a seeded run."""
    output_directory = working_directory / "runs" / algorithm_name.replace(":", "-")
    arguments = ["cartpole/apex", f"algorithm.name={algorithm_name}", *SETTINGS]
    result = run_cli("train", *arguments, "--out", output_directory, cwd=working_directory)
    assert result.returncode == 0, result.stderr
    checkpoint = open_run_directory(output_directory).checkpoints.load_latest_checkpoint()
    return checkpoint.state.learner.weights


def test_released_example_beside_user_modules_trains_with_its_following_override(tmp_path):
    shutil.copy(STORED_DIRECTORY / "own_algorithm_51d11bb.py.txt", tmp_path / "own_algorithm.py")
    shutil.copy(ROOT / "examples" / "own_algorithm.py", tmp_path / "current_example.py")
    for name, text in USER_MODULES.items():
        (tmp_path / name).write_text(text)

    released = train_through_cli(tmp_path, "own_algorithm:SoftQ")
    current = train_through_cli(tmp_path, "current_example:SoftQ")
    without_override = train_through_cli(tmp_path, "learner:WithoutOverride")

    # The eager and the static version agree, so runs are reproducible, and only `following` can
    # cause the difference from the third run.
    np.testing.assert_array_equal(released.values, current.values)
    assert np.abs(released.values - without_override.values).max() > 1e-3
