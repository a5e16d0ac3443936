"""Runs one episode of a stored policy step by step, for a video or a report."""

import os
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from qfleet.evaluation.stored_environment import check_environment_spec, seed_environment_globals
from qfleet.inference.model import PolicySnapshot
from qfleet_actors.envs.base import BatchedEnv
from qfleet_actors.evaluator import Evaluator
from qfleet_core.errors import UsageError
from qfleet_core.networks.adapters import Tensors
from qfleet_core.utils.trees import merge_trees


class EpisodeStep(NamedTuple):
    """One observation of an episode, and the transition that led to it.

    Attributes:
        observation: The network's inputs, as a batch of 1.
        frame: The environment's rendering as uint8, if it was requested.
        reward: The reward as training sees it: clipped under `env.clip_rewards`. 0 at the start.
        terminated: Whether the observation has no value.
    """

    observation: Tensors
    frame: np.ndarray | None
    reward: float
    terminated: bool


def run_episode(
    snapshot: PolicySnapshot, seed: int, render: bool = False
) -> Generator[EpisodeStep]:
    """Yield each step of an episode, from its first observation to its last.

    The episode also ends at `eval.max_steps`, or if the environment fails. Close the generator to
    close the environment.

    Raises:
        UsageError: If the environment does not work, has other spaces than in training, or cannot
            render although `render` is set.
    """
    config = snapshot.config.copy_sections()
    if render:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        config.eval.kwargs = config.eval.kwargs | {"render_mode": "rgb_array"}
    check_environment_spec(config, snapshot.spec)
    seed_environment_globals(seed)
    rng = np.random.default_rng(seed)
    with closing(Evaluator(config, snapshot.spec, rng, max_env_count=1)) as evaluator:
        collector = evaluator.collector
        evaluator.flat_weights.load_weights(snapshot.weights)
        evaluator.is_sampled = snapshot.is_sampled
        evaluator.reset_envs()
        reward = 0.0
        terminated = False
        for _ in range(evaluator.max_episode_steps + 1):
            stacks = collector.get_observation()
            observation = {name: stack[:1].clone() for name, stack in stacks.items()}
            frame = _render_frame(evaluator.envs) if render else None
            yield EpisodeStep(observation, frame, reward, terminated)
            if collector.episode_end[0]:
                return
            evaluator.step_envs()
            if collector.failed is not None and collector.failed[0]:
                return
            reward = float(collector.trajectory.reward[collector.time - 1, 0])
            terminated = bool(collector.trajectory.terminated[collector.time - 1, 0])


def concatenate_observations(steps: list[EpisodeStep]) -> Tensors:
    """Return the observations of `steps` as one batch."""
    return merge_trees(torch.cat, [step.observation for step in steps])


def _render_frame(envs: BatchedEnv) -> np.ndarray:
    try:
        frame = envs.render()
    except NotImplementedError:
        frame = None
    if not isinstance(frame, np.ndarray):
        raise UsageError("a video needs an environment whose render() returns an image")
    return (frame * 255 if frame.dtype.kind == "f" else frame).astype(np.uint8)
