"""The experience that an actor collects between two messages to the buffer."""

from dataclasses import dataclass, field

import numpy as np

from qfleet_core.data.frame_stack import compute_stack_indices
from qfleet_core.utils.serialization import Arrays


@dataclass
class Trajectory:
    """Consecutive steps of all of an actor's environments. Arrays are [time, envs, ...].

    The final observation of an episode has a time step of its own, as under Gymnasium's next-step
    autoreset. That step is not `valid`. In return, the observation after a valid step is always at
    the next time step. With same-step autoreset there is no such step: a truncated episode's final
    observation is in `final_frames`, and a terminated one's is not needed.

    There are T = `length` + lookahead time steps. The first `length` are the segment. The
    lookahead completes the segment's n-step returns, and becomes the start of the next segment.

    Attributes:
        length: The number of time steps in the segment.
        stack_size: The number of frames in an observation stack.
        frames: The network inputs by name, with `stack_size - 1 + T + 1` time steps: they begin
            `stack_size - 1` steps early, and include the observation after the last step.
        history_length: [T + 1, envs]. The number of earlier frames of the same episode, at most
            `stack_size - 1`.
        action: [T, envs, action size].
        extras: The policy's other outputs, by name.
        reward: [T, envs], clipped if `env.clip_rewards` is set.
        valid: [T, envs]. False for the autoreset step after an episode's end.
        terminated: [T, envs]. True where the next state has no value.
        done: [T, envs]. True where the episode is terminated or truncated.
        final_frames: With same-step autoreset, one frame [T, envs, ...] of each input. It follows
            the step at the same position, where `has_final_frame` is true.
        has_final_frame: [T, envs], or None without same-step autoreset.
    """

    length: int
    stack_size: int
    frames: Arrays
    history_length: np.ndarray
    action: np.ndarray
    extras: Arrays
    reward: np.ndarray
    valid: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    final_frames: Arrays = field(default_factory=dict)
    has_final_frame: np.ndarray | None = None

    def get_observations(self, times: int | slice) -> Arrays:
        """Return the frame stacks at `times`, as [times, envs, stack_size, ...] by input name.

        An integer gives no time axis. The arrays may be views of `frames`.
        """
        if self.stack_size == 1:
            return {name: frames[times, :, None] for name, frames in self.frames.items()}
        time_count, env_count = self.history_length.shape
        newest_indices = np.arange(time_count)[times, None] + self.stack_size - 1
        indices = compute_stack_indices(newest_indices, self.history_length[times], self.stack_size)
        env_indices = np.arange(env_count)[:, None]
        return {name: frames[indices, env_indices] for name, frames in self.frames.items()}
