"""Bootstraps truncated episodes under same-step autoreset."""

import numpy as np
import torch

from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import convert_to_tensors
from qfleet_core.networks.base import Network


@torch.no_grad()
def bootstrap_final_frames(
    network: Network, trajectory: Trajectory, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return `reward` and `terminated`, with the value of each final frame added to its reward.

    Under same-step autoreset, the observation after a truncated step is that of the next episode,
    so the step must not bootstrap from it.
    """
    has_final_frame = trajectory.has_final_frame
    if has_final_frame is None or not has_final_frame.any():
        return trajectory.reward, trajectory.terminated
    last_stacks = trajectory.get_observations(slice(len(has_final_frame)))
    final_stacks = {
        name: np.concatenate(
            [last_stacks[name][has_final_frame][:, 1:], frames[has_final_frame][:, None]], axis=1
        )
        for name, frames in trajectory.final_frames.items()
    }
    final_values = network.compute_value(convert_to_tensors(final_stacks)).numpy()
    reward = trajectory.reward.copy()
    reward[has_final_frame] += gamma * final_values
    return reward, trajectory.terminated | has_final_frame
