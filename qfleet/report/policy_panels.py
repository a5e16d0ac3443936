"""The panels on a run's best policy. Most of them come from running one episode."""

import itertools
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
import torch

from qfleet.evaluation.episode import EpisodeStep, concatenate_observations, run_episode
from qfleet.evaluation.stored_environment import load_runnable_snapshot
from qfleet.inference.model import InferenceModel, PolicySnapshot
from qfleet.report.plots import (
    Panel,
    create_band_trace,
    create_line_trace,
    create_scatter_trace,
    encode_image_url,
)
from qfleet.report.saliency_panels import create_saliency_panels
from qfleet.storage.run_directory import RunDirectory
from qfleet_core.errors import UsageError, format_error
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.q_network import QNetwork
from qfleet_core.networks.q_table import QTable
from qfleet_core.networks.value_heads import CategoricalHead
from qfleet_core.returns import compute_discounted_returns
from qfleet_core.settings import AlgorithmSettings

EPISODE_SEED = 0
EPISODE_TIMEOUT_SECONDS = 5
MAX_EPISODE_STEPS = 1000
MAX_VIDEO_STEPS = 150
MAX_PLOTTED_ACTIONS = 8
MAX_PLOTTED_STATES = 5000
QUANTILE_LEVELS = (0.1, 0.5, 0.9)

_RETURN_AXIS_TITLES = ("step", "discounted return")


def create_policy_panels(directory: RunDirectory) -> Iterator[Panel]:
    """Yield the panels that apply to the run's network. If it cannot be run, one says why."""
    try:
        snapshot = load_runnable_snapshot(directory.location)
        network = InferenceModel(snapshot).network
        if isinstance(network, QTable):
            yield _plot_q_table(network)
        steps = _collect_steps(run_episode(snapshot, EPISODE_SEED), MAX_EPISODE_STEPS)
    except UsageError as error:
        yield Panel("The policy could not be run", str(error))
        return
    observations = concatenate_observations(steps)
    if len(steps) > 1:
        values = network.compute_value(observations).numpy()
        yield _plot_value_error(values, steps, snapshot.config.algorithm)
    if isinstance(network, QNetwork) and network.value_head.output_size > 1:
        yield _plot_return_distributions(network, observations)
    if isinstance(network, QNetwork) and network.is_dueling:
        yield from create_saliency_panels(network, observations)
    yield _create_video_panel(snapshot)


def _collect_steps(episode: Generator[EpisodeStep], max_steps: int) -> list[EpisodeStep]:
    """Return the first observation and up to `max_steps` more, and close `episode`."""
    with closing(episode):
        steps = [next(episode)]
        deadline = time.monotonic() + EPISODE_TIMEOUT_SECONDS  # Start-up time does not count.
        for step in itertools.islice(episode, max_steps):
            if time.monotonic() >= deadline:
                break
            steps.append(step)
    return steps


def compute_observed_returns(
    steps: list[EpisodeStep], last_value: float, gamma: float
) -> np.ndarray:
    """Return the discounted return from each of `steps` but the last.

    Unless the episode has terminated, the returns bootstrap from the last step's `last_value`.
    """
    rewards = np.array([*(step.reward for step in steps[1:]), last_value], np.float64)
    discounts = np.array([*(gamma * (not step.terminated) for step in steps[1:]), 0])
    return compute_discounted_returns(rewards, discounts)[:-1]


def _plot_value_error(
    values: np.ndarray, steps: list[EpisodeStep], settings: AlgorithmSettings
) -> Panel:
    returns = compute_observed_returns(steps, values[-1], settings.gamma)
    mean_error = np.mean(values[:-1] - returns)
    caption = (
        f"In one episode, predictions are {abs(mean_error):.3g} too "
        f"{'high' if mean_error > 0 else 'low'} on average."
    )
    if not steps[-1].terminated:
        caption += " The episode was truncated, so the returns bootstrap from the last prediction."
    if not settings.buffer_type.is_replay:
        caption += " The values are those of the stochastic policy, whose return is often lower."
    times = range(len(returns))
    traces = [
        create_line_trace("predicted", times, values[:-1], color_index=0),
        create_line_trace("observed", times, returns, color_index=1),
    ]
    return Panel("Predicted value and observed return", caption, traces, _RETURN_AXIS_TITLES)


def _plot_return_distributions(network: QNetwork, observations: Tensors) -> Panel:
    """Plot quantiles of the return of each choice of the action's first head."""
    head = network.value_head
    levels = torch.tensor(QUANTILE_LEVELS)
    predictions = head(network(observations))[:, 0, :MAX_PLOTTED_ACTIONS]
    # `quantiles` is [levels, steps, actions].
    if isinstance(head, CategoricalHead):
        atom_indices = (predictions.cumsum(-1)[None] < levels[:, None, None, None]).sum(-1)
        quantiles = head.atoms[atom_indices.clamp(max=head.output_size - 1)]
    else:
        quantiles = predictions.quantile(levels, dim=-1)
    times = range(len(predictions))
    traces = []
    for action, (low, median, high) in enumerate(quantiles.permute(2, 0, 1).numpy()):
        traces.append(create_band_trace(f"action {action}", times, low, high, action))
        traces.append(create_line_trace(f"action {action}", times, median, action))
    caption = "Each action's median in that episode, with a band from the 10% to the 90% quantile."
    return Panel("Return distributions", caption, traces, _RETURN_AXIS_TITLES)


def _plot_q_table(network: QTable) -> Panel:
    q_values = network.tables.mean(0)[:, 0]  # [states, choices] of the action's first head.
    states = q_values.any(1).nonzero()[:, 0].numpy()  # The others were never updated.
    states = states[:: max(math.ceil(len(states) / MAX_PLOTTED_STATES), 1)]
    values, greedy_actions = (tensor.numpy()[states] for tensor in q_values.max(1))
    traces = []
    for action in np.unique(greedy_actions).tolist():
        is_greedy = greedy_actions == action
        name = f"action {action}"
        traces.append(create_scatter_trace(name, states[is_greedy], values[is_greedy], action))
    caption = "The value of each visited state, colored by its greedy action."
    return Panel("Q-table", caption, traces, ("state", "value"), {"showlegend": True})


def _create_video_panel(snapshot: PolicySnapshot) -> Panel:
    try:
        steps = _collect_steps(run_episode(snapshot, EPISODE_SEED, render=True), MAX_VIDEO_STEPS)
        frames = [np.asarray(step.frame) for step in steps]
        return Panel("Episode video", image_url=encode_image_url(frames))
    except Exception as error:  # An environment that cannot render may raise anything.
        return Panel("No episode video", format_error(error))
