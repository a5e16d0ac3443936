"""Builds updaters and their batches, and runs single updates."""

import torch
from gymnasium.spaces import Box, Discrete

from qfleet_core.acceleration.executors import EagerExecutor
from qfleet_core.algorithms.base import build_network, load_algorithm
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_learner.learner import Learner
from tests.support.components import copy_sample, create_plan
from tests.support.envs import ConstantEnv

SMALL_REPLAY_SETTINGS = {"algorithm__batch_size": 16, "replay__warmup": 1, "actors__envs": 2}


def create_three_action_env():
    """Return an environment with one state and three discrete actions."""
    return ConstantEnv(action_space=Discrete(3))


def create_continuous_env():
    """Return an environment with one state and actions in [-1, 1]²."""
    return ConstantEnv(action_space=Box(-1, 1, (2,)))


def build_updater(plan, network=None):
    """Return the plan's updater, running eagerly on `network` or on a new one."""
    network = network or build_network(plan.config, plan.spec)
    return load_algorithm(plan.config).updater(network, plan, LearnerGroup(), EagerExecutor())


def create_updater(env, preset, **settings):
    """Return an eager updater for the arguments of `create_plan`."""
    return build_updater(create_plan(env, preset, **settings))


def create_constant_observation(batch_size=1):
    """Return a batch of the only observation of a default `ConstantEnv`."""
    return {"index": torch.zeros(batch_size, 1, 1, dtype=torch.int64)}


def create_transition_batch(reward, discount, weight=None, action=None):
    """Return transitions of a default `ConstantEnv`. Actions default to 0, and weights to 1."""
    batch_size = len(reward)
    return TransitionBatch(
        observation=create_constant_observation(batch_size),
        action=torch.tensor(action or [[0]] * batch_size),
        reward=torch.tensor(reward),
        discount=torch.tensor(discount),
        next_observation=create_constant_observation(batch_size),
        weight=torch.tensor(weight or [1.0] * batch_size),
    )


def run_learner(plan, sample):
    """Train a new learner on a copy of `sample`. Return it and the new priorities, if any."""
    learner = Learner(plan)
    updates = learner.learn_from_sample(copy_sample(sample), 0)
    updates += learner.collect_priority_updates()
    return learner, [update.priorities for update in updates]
