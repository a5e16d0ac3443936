"""Creates run directories without training."""

import json
import shutil

from qfleet.storage.checkpoints import BestWeights
from qfleet.storage.run_directory import get_run_directory
from tests.support.runs import STORED_DIRECTORY


def copy_stored_run(path, seed=0, note="", **summary):
    """Copy a stored CartPole run to `path`, and override entries of its `summary.json`.

    `note` becomes both `env.kwargs.note` and the run's only warning.
    """
    shutil.copytree(STORED_DIRECTORY / "format-1", path)
    directory = get_run_directory(path)
    config = directory.read_flat_config() | {"seed": seed, "env.kwargs": {"note": note}}
    (path / "config.yaml").write_text(json.dumps(config))
    defaults = {"eval_return": 1.0, "status": "finished", "warnings": [note]}
    directory.write_summary(directory.read_summary() | defaults | summary)
    return path


def save_actor_as_run(path, actor):
    """Write a run directory whose best weights are those of `actor`."""
    directory = get_run_directory(path)
    directory.initialize_run(actor.plan.config, actor.plan.spec, "id")
    directory.checkpoints.save_best_weights(BestWeights(actor.flat_weights.get_weights(1), 0))
    return path
