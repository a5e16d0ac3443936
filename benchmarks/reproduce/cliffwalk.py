"""Prioritized against uniform replay on the Blind Cliffwalk (Schaul et al., 2016)."""

import itertools
from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.components import learn_from_shard
from benchmarks.reproduce.jobs import Job
from benchmarks.reproduce.presentation import format_mean_and_range, plot_mean_and_range
from benchmarks.reproduce.tabular_plan import prepare_tabular_plan
from benchmarks.tables import print_header, print_row
from qfleet_core.data.messages import ExperienceMessage, Segment
from qfleet_learner.learner import Learner
from qfleet_replay.prioritized.shard import ReplayShard

STATE_COUNTS = (2, 4, 6, 8, 10)
SEEDS = range(1, 6)
MAX_SQUARED_ERROR = 1e-3
SECONDS_PER_JOB = 20  # On average: only the largest size takes more than a few seconds.


def create_all_transitions(state_count: int) -> ExperienceMessage:
    """Return the transitions of all 2ⁿ action sequences.

    The correct action alternates from state to state, and a wrong one ends the episode.
    """
    state_action_pairs = []
    for actions in itertools.product((0, 1), repeat=state_count):
        for state, action in enumerate(actions):
            state_action_pairs.append((state, action))
            if action != state % 2:
                break
    state, action = np.array(state_action_pairs).T
    is_correct = action == state % 2
    is_last = state == state_count - 1
    segment = Segment(
        frames={"index": np.stack([state, (state + 1) % state_count], axis=1).reshape(-1, 1)},
        compressed_frames={},
        frame_indices=2 * np.arange(len(state)),
        history_length=np.zeros(len(state), np.uint8),
        bootstrap_offset=np.ones(len(state), np.uint8),
        action=action[:, None],
        reward=np.float32(is_correct & is_last),
        discount=np.float32((1 - 1 / state_count) * (is_correct & ~is_last)),
        priorities=None,
    )
    return ExperienceMessage(actor_index=0, weights_version=0, experience=segment)


def count_cliffwalk_updates(state_count: int, is_prioritized: bool, seed: int) -> int:
    """Return the updates until the table's mean squared error is below `MAX_SQUARED_ERROR`."""
    torch.set_num_threads(1)
    overrides = {
        "seed": seed,
        "algorithm.batch_size": 1,
        "algorithm.lr": 0.25,
        "learner.compile_after": None,
        "replay.ratio": None,
        "replay.warmup": 1,
        "replay.prioritized": is_prioritized,
    }
    if is_prioritized:
        overrides |= {"replay.alpha": 1, "replay.beta": 0}
    plan = prepare_tabular_plan(state_count, 2, overrides)
    plan.shard = replace(plan.shard, batches_per_sample=1)  # Each new priority applies at once.
    learner = Learner(plan)
    shard = ReplayShard(plan, 0)
    shard.insert(create_all_transitions(state_count))
    q_values = learner.updater.network.tables.data.normal_(0, 0.1)[0, :, 0].numpy()  # A view.
    states = np.arange(state_count)
    expected = np.zeros((state_count, 2))
    expected[states, states % 2] = (1 - 1 / state_count) ** (state_count - 1 - states)
    while np.square(q_values - expected).mean() >= MAX_SQUARED_ERROR:
        learn_from_shard(learner, shard)
    return learner.update_count


JOBS = [
    Job(count_cliffwalk_updates, *arguments)
    for arguments in itertools.product(STATE_COUNTS, (False, True), SEEDS)
]
JOBS_BY_GROUP = {"cliffwalk": JOBS}


def report_results(figure: Figure) -> None:
    counts = np.reshape([job.read_result() for job in JOBS], (len(STATE_COUNTS), 2, len(SEEDS)))
    transition_counts = [2 ** (state_count + 1) - 2 for state_count in STATE_COUNTS]
    figure.set_figwidth(5)
    axes = figure.subplots()
    plot_mean_and_range(axes, transition_counts, counts[:, 0].T, "uniform", marker="o")
    plot_mean_and_range(axes, transition_counts, counts[:, 1].T, "prioritized", marker="o")
    axes.set(xscale="log", yscale="log", xlabel="transitions in replay", ylabel="updates needed")
    axes.legend()
    print_header("States", "Transitions", "Uniform", "Prioritized", "Ratio")
    for index, (uniform, prioritized) in enumerate(counts):
        print_row(
            STATE_COUNTS[index],
            f"{transition_counts[index]:,}",
            format_mean_and_range(uniform, decimals=0),
            format_mean_and_range(prioritized, decimals=0),
            f"{uniform.mean() / prioritized.mean():.1f}×",
        )
