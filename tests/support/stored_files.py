"""Reads the `.npz` files of runs with NumPy alone, independently of the code under test."""

from pathlib import Path

import numpy as np

from tests.support.runs import STORED_DIRECTORY

STORED_RUN_NAMES = sorted(path.name for path in STORED_DIRECTORY.glob("format-*"))


def read_stored_arrays(run_name, pattern, required_key=None):
    """Return a stored run's only `.npz` file that matches `pattern` and has `required_key`."""
    matches = []
    for path in (STORED_DIRECTORY / run_name).glob(pattern):
        with np.load(path) as archive:
            if required_key is None or required_key in archive:
                matches.append(dict(archive))
    (arrays,) = matches
    return arrays


def read_final_weights(run):
    """Return the weights in the newest checkpoint of `run`."""
    with np.load(max(Path(run).glob("checkpoints/*.npz"))) as archive:
        return archive["weights"]


def describe_arrays(arrays):
    """Return the dtype and shape of each array, by key."""
    return {key: (array.dtype, array.shape) for key, array in arrays.items()}
