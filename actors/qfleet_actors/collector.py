"""Steps a batch of environments, and records the results in a `Trajectory`."""

from time import perf_counter

import numpy as np
import torch

from qfleet_actors.envs.base import BatchedEnv, StepResult
from qfleet_actors.envs.wrapper_chain import RAW_RETURN_KEY
from qfleet_core.data.evaluation import Episode
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import (
    ActionDecoder,
    ObservationPreprocessor,
    Tensors,
    convert_to_tensors,
)
from qfleet_core.settings import EnvSettings
from qfleet_core.specs import STATE_INPUT, EnvironmentSpec
from qfleet_core.utils.serialization import Arrays, add_prefix, strip_prefix


class TrajectoryCollector:
    """Fills one trajectory repeatedly. Each segment starts with the previous one's lookahead.

    Args:
        envs: The environments. Call `reset` before the first `step`.
        spec: Their spaces, as the network was built for.
        settings: Supplies `clip_rewards` and `life_ends`.
        segment_length: The number of time steps in a segment.
        lookahead: The number of extra time steps after it.

    Attributes:
        trajectory: What has been recorded.
        time: The index of the next time step in `trajectory`.
        episode_start: [envs]. True where the current observation is the first of an episode.
        episode_end: [envs]. True where the last step ended an episode.
        episode_returns: [envs]. The unclipped return of each unfinished episode so far.
        failed: [envs]. True for environments that failed in the last step. None if none did.
        env_seconds: The time spent stepping the environments, or waiting for their workers.
    """

    def __init__(
        self,
        envs: BatchedEnv,
        spec: EnvironmentSpec,
        settings: EnvSettings,
        segment_length: int,
        lookahead: int = 0,
    ) -> None:
        self.envs = envs
        self._settings = settings
        self._preprocessor = ObservationPreprocessor(spec)
        self._action_decoder = ActionDecoder(spec.action)
        self._max_history_length = spec.stack_size - 1
        self._time_count = segment_length + lookahead
        shape = (self._time_count, envs.env_count)
        frame_count = self._max_history_length + self._time_count + 1
        action_dtype = np.int64 if spec.action.kind == "discrete" else np.float32
        self.trajectory = Trajectory(
            length=segment_length,
            stack_size=spec.stack_size,
            frames={
                name: np.zeros((frame_count, envs.env_count, *frame.shape), frame.dtype)
                for name, frame in spec.inputs.items()
            },
            history_length=np.zeros((self._time_count + 1, envs.env_count), np.uint8),
            action=np.zeros((*shape, spec.action.size), action_dtype),
            extras={},
            reward=np.zeros(shape, np.float32),
            valid=np.zeros(shape, bool),
            terminated=np.zeros(shape, bool),
            done=np.zeros(shape, bool),
        )
        if envs.is_same_step:
            self.trajectory.has_final_frame = np.zeros(shape, bool)
            self.trajectory.final_frames = {
                name: np.zeros((*shape, *frame.shape), frame.dtype)
                for name, frame in spec.inputs.items()
            }
        # A stored run may have been trained without the mask that its environment now provides.
        self._leaf_count = len(spec.observations) + spec.has_action_mask
        self.time = 0
        self.failed: np.ndarray | None = None
        self.env_seconds = 0.0
        self._finished_episodes: list[Episode] = []
        # The decoder and the preprocessor cost more than a fast environment's step. If one turns
        # out to only reshape, these are set, and it is bypassed from then on.
        self._passthrough_action_shape: tuple[int, ...] | None = None
        self._passthrough_frames: np.ndarray | None = None

    @property
    def is_full(self) -> bool:
        """Whether the trajectory is complete, so that `start_next_segment` must come next."""
        return self.time == self._time_count

    def reset(self, seed: int) -> None:
        """Start new episodes and a new trajectory."""
        env_count = self.envs.env_count
        self.time = 0
        self._store_frames(self.envs.reset(seed))
        self.trajectory.history_length[0] = 0
        if STATE_INPUT in self.trajectory.frames:
            self.trajectory.frames[STATE_INPUT].fill(0)
        self.episode_start = np.ones(env_count, bool)
        self.episode_end = np.zeros(env_count, bool)
        self.episode_returns = np.zeros(env_count)

    def get_observation(self) -> Tensors:
        """Return the current frame stacks, [envs, stack_size, ...]. They may be views."""
        return convert_to_tensors(self.trajectory.get_observations(self.time))

    def step(
        self, action: np.ndarray, extras: Arrays | None = None, next_state: np.ndarray | None = None
    ) -> None:
        """Take `action` [envs, action size], and record the step with the policy's `extras`.

        A recurrent network's `next_state` becomes part of the next observation, unless that starts
        an episode.
        """
        self.trajectory.action[self.time] = action
        self._store_extras(extras or {})
        previous_lives = None
        if self._settings.life_ends and self.envs.lives is not None:
            previous_lives = self.envs.lives.copy()
        env_action = self._decode_action(action)
        start_time = perf_counter()
        result = self.envs.step(env_action)
        self.env_seconds += perf_counter() - start_time
        self._update_episodes(result)
        self._record_step(result, previous_lives)
        self.time += 1
        self._store_frames(result.leaves)
        if next_state is not None:
            self._store_state(next_state)

    def truncate_segment(self, extras: Arrays) -> None:
        """End a segment without lookahead early. `extras` are those of the current observation.

        Every episode counts as truncated in it, and its remaining time steps are not valid.
        """
        self._store_extras(extras)
        self.trajectory.done[self.time - 1 :] = True
        self.trajectory.valid[self.time :] = False
        self.trajectory.reward[self.time :] = 0

    def pop_finished_episodes(self) -> list[Episode]:
        """Return the episodes that have finished since the last call."""
        episodes = self._finished_episodes
        self._finished_episodes = []
        return episodes

    def start_next_segment(self) -> None:
        """Move the lookahead, and the frames that it needs, to the start of the trajectory."""
        length = min(self.trajectory.length, self.time)
        for array in self._get_time_major_arrays().values():
            array[: len(array) - length] = array[length:]
        self.time -= length

    def state_dict(self) -> Arrays:
        """Return what the next segment starts with, by stored key. Call it between segments."""
        length = self.trajectory.length
        arrays = self._get_time_major_arrays()
        return {key: array[: len(array) - length] for key, array in arrays.items()} | {
            "fresh": self.episode_start.copy(),
            "ended": self.episode_end.copy(),
            "returns": self.episode_returns.copy(),
            "time": np.array(self.time),
        }

    def load_state_dict(self, state: Arrays) -> None:
        """Continue from the result of `state_dict`. The environments are restored separately."""
        for name, values in strip_prefix("notes.", state).items():
            if name != "action":
                self._allocate_extra(name, values.shape[1:], values.dtype)
        for key, array in self._get_time_major_arrays().items():
            if key in state:  # An actor that had not acted yet stored no actions.
                array[: len(state[key])] = state[key]
        self.episode_start = state["fresh"]
        self.episode_end = state["ended"]
        self.episode_returns = state["returns"]
        self.time = int(state["time"])

    def _get_time_major_arrays(self) -> Arrays:
        """Return the trajectory's arrays, by stored key."""
        trajectory = self.trajectory
        final_arrays = add_prefix("final_frames.", trajectory.final_frames)
        if trajectory.has_final_frame is not None:
            final_arrays["has_final_frame"] = trajectory.has_final_frame
        return final_arrays | {
            "age": trajectory.history_length,
            "reward": trajectory.reward,
            "real": trajectory.valid,
            "terminal": trajectory.terminated,
            "last": trajectory.done,
            "notes.action": trajectory.action,
            **add_prefix("notes.", trajectory.extras),
            **add_prefix("frames.", trajectory.frames),
        }

    def _store_extras(self, extras: Arrays) -> None:
        for name, values in extras.items():
            if name not in self.trajectory.extras:
                self._allocate_extra(name, values.shape, values.dtype)
            self.trajectory.extras[name][self.time] = values

    def _allocate_extra(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.trajectory.extras[name] = np.zeros((self._time_count, *shape), dtype)

    def _update_episodes(self, result: StepResult) -> None:
        is_done = result.terminated | result.truncated
        self.episode_start = is_done if self.envs.is_same_step else self.episode_end
        self.episode_end = is_done
        self.failed = result.failed
        if result.failed is not None:
            self.episode_start = self.episode_start | result.failed
            self.episode_returns[result.failed] = 0
        self.episode_returns += result.reward
        for index in self.episode_end.nonzero()[0].tolist():
            info = self.envs.get_numeric_info(index)
            episode_return = info.pop(RAW_RETURN_KEY, float(self.episode_returns[index]))
            self._finished_episodes.append(Episode(index, episode_return, info))
            self.episode_returns[index] = 0

    def _record_step(self, result: StepResult, previous_lives: np.ndarray | None) -> None:
        trajectory = self.trajectory
        time = self.time
        if result.failed is not None:
            # The episode counts as truncated one step earlier, and this step as its reset.
            trajectory.done[max(time - 1, 0)] |= result.failed
        terminated = result.terminated
        if previous_lives is not None and self.envs.lives is not None:
            terminated = terminated | (self.envs.lives < previous_lives)
        continues_episode = ~self.episode_start
        if trajectory.has_final_frame is None:
            trajectory.valid[time] = continues_episode
        else:
            trajectory.valid[time] = True if result.failed is None else ~result.failed
            trajectory.has_final_frame[time] = result.truncated & ~terminated
            if result.final_leaves:
                for name, frame in self._preprocess_leaves(result.final_leaves).items():
                    trajectory.final_frames[name][time] = frame
        trajectory.terminated[time] = terminated
        trajectory.done[time] = terminated | result.truncated
        trajectory.reward[time] = result.reward
        if self._settings.clip_rewards:
            reward = trajectory.reward[time]
            # An infinite reward is left for the actor to report.
            np.clip(reward, -1, 1, out=reward, where=np.isfinite(reward))
        if self._max_history_length:
            length = np.minimum(trajectory.history_length[time] + 1, self._max_history_length)
            trajectory.history_length[time + 1] = length * continues_episode

    def _decode_action(self, action: np.ndarray) -> np.ndarray:
        if self._passthrough_action_shape:
            return action.reshape(self._passthrough_action_shape)
        decoded = self._action_decoder.forward(torch.from_numpy(action)).numpy()
        if np.may_share_memory(action, decoded):
            self._passthrough_action_shape = decoded.shape
        return decoded

    def _store_frames(self, leaves: list[np.ndarray]) -> None:
        index = self._max_history_length + self.time
        if (frames := self._passthrough_frames) is not None:
            frames[index] = leaves[0].reshape(frames.shape[1:])
            return
        for name, frame in self._preprocess_leaves(leaves).items():
            self.trajectory.frames[name][index] = frame
            if len(leaves) == 1 and _is_reshaped_view(frame, leaves[0]):
                self._passthrough_frames = self.trajectory.frames[name]

    def _store_state(self, state: np.ndarray) -> None:
        frames = self.trajectory.frames[STATE_INPUT]
        frames[self._max_history_length + self.time] = state * ~self.episode_start[:, None]
        if self.trajectory.final_frames:
            self.trajectory.final_frames[STATE_INPUT][self.time - 1] = state

    def _preprocess_leaves(self, leaves: list[np.ndarray]) -> Arrays:
        tensors = [torch.from_numpy(leaf) for leaf in leaves[: self._leaf_count]]
        return {name: frame.numpy() for name, frame in self._preprocessor.forward(tensors).items()}


def _is_reshaped_view(view: np.ndarray, source: np.ndarray) -> bool:
    is_contiguous = view.flags.c_contiguous and source.flags.c_contiguous
    return is_contiguous and view.size == source.size and np.may_share_memory(source, view)
