"""Measures how close a trained policy's values are to the exact ones."""

import itertools
import tempfile
from functools import partial

import numpy as np

import qfleet
from tests.support.tasks import Chain, Endless, GrowingChain, TwoChains

GAMMA = 0.99
# Each factory takes a step counter that all its instances share.
VALUE_TASKS = {
    "chain with reward 1": lambda step_counter: Chain(reward=1),
    "chain with reward 5,000": lambda step_counter: Chain(reward=5000),
    "reward grows from 1 to 100": GrowingChain,
    "second chain with reward 100": TwoChains,
    "constant reward 1": lambda step_counter: Endless(),
}


def measure_max_value_error(preset, task_name, seed, **overrides):
    """Train for 100,000 steps, and return the largest relative value error over all states."""
    create_task = partial(VALUE_TASKS[task_name], itertools.count())
    settings = {"env.id": create_task, "env.max_episode_steps": 100, "steps": 100_000}
    settings |= {"runner": "local", "seed": seed} | overrides
    with tempfile.TemporaryDirectory() as output_directory:
        policy = qfleet.load_policy(qfleet.train(preset, settings, output_directory, quiet=True))
    expected = create_task().compute_values(GAMMA)
    return float(np.abs(policy.value(np.arange(len(expected))) / expected - 1).max())
