"""Creates Atari environments with ALE's own vector environment, where it has the options."""

import importlib
import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from qfleet_core.settings import EnvSettings
from qfleet_core.utils.imports import import_object

# ALE then gives one 84×84 grayscale frame per step. qfleet stacks frames and clips rewards itself.
DEFAULT_KWARGS = {"stack_num": 1, "reward_clipping": False}
DEFAULT_FRAME_SKIP = 4
MAX_EPISODE_FRAMES = 108_000
MAX_NOOP_COUNT = 30
FRAME_SIZE = 84
_VECTOR_CLASS = "ale_py.vector_env:AtariVectorEnv"


def is_atari_id(env_id: str) -> bool:
    """Return whether `env_id` is one that importing `ale_py` registers."""
    return env_id.startswith("ALE/") or env_id.endswith("NoFrameskip-v4")


def register_atari_envs() -> None:
    """Register the Atari ids, and silence the emulator's banner."""
    ale_py = importlib.import_module("ale_py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def is_atari_spec(spec: EnvSpec) -> bool:
    """Return whether `spec` is an ALE game."""
    return str(spec.entry_point).startswith("ale_py")


def can_vectorize_atari(settings: EnvSettings) -> bool:
    """Return whether ALE's vector environment has all the options in `settings`."""
    parameters = inspect.signature(import_object(_VECTOR_CLASS)).parameters
    has_options = settings.kwargs.keys() <= {*parameters, "render_mode"}
    return has_options and not settings.train_wrappers


def create_atari_env(
    spec: EnvSpec, settings: EnvSettings, env_count: int, thread_count: int
) -> Any:
    """Create `env_count` instances of the game in `spec` or, if ALE cannot vectorize it, one.

    This bypasses `gymnasium.make_vec`, because some ids specify another frame skip, or none.
    """
    kwargs = {key: spec.kwargs[key] for key in ("game", "repeat_action_probability")}
    frame_skip = settings.kwargs.get("frameskip", DEFAULT_FRAME_SKIP)
    max_frames = (settings.max_episode_steps or MAX_EPISODE_FRAMES // frame_skip) * frame_skip
    kwargs["max_num_frames_per_episode"] = max_frames
    kwargs |= settings.kwargs
    kwargs.pop("render_mode", None)  # The observation serves as the rendering.
    if can_vectorize_atari(settings):
        kwargs = DEFAULT_KWARGS | {"num_threads": thread_count} | kwargs
        return import_object(_VECTOR_CLASS)(num_envs=env_count, **kwargs)
    env = import_object("ale_py.env:AtariEnv")(
        **{"obs_type": "grayscale"} | kwargs | {"frameskip": 1, "render_mode": "rgb_array"}
    )
    return AtariPreprocessingWrapper(env, frame_skip)


class AtariPreprocessingWrapper(gymnasium.Wrapper):
    """The preprocessing of ALE's vector environment, for one game that has no frame skip.

    An episode starts with random no-ops and FIRE. Each action is repeated `frame_skip` times. A
    screen is the maximum of the last two frames, resized to 84×84; RAM is left as it is.
    """

    def __init__(self, env: Any, frame_skip: int) -> None:
        super().__init__(env)
        self._frame_skip = frame_skip
        self._needs_fire = env.get_action_meanings()[1] == "FIRE"
        self._is_screen = len(env.observation_space.shape) > 1
        if self._is_screen:
            shape = (FRAME_SIZE, FRAME_SIZE, *env.observation_space.shape[2:])
            self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the game, and take the initial actions."""
        frame, info = self.env.reset(seed=seed, options=options)
        noop_count = int(self.np_random.integers(MAX_NOOP_COUNT + 1))
        for action in [0] * noop_count + [1] * self._needs_fire:
            frame, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                frame, info = self.env.reset()
        return self._process_frames([frame]), info

    def step(self, action: Any) -> Any:
        """Repeat `action`, and return the sum of the rewards."""
        frames = []
        total_reward = 0.0
        for _ in range(self._frame_skip):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames.append(frame)
            total_reward += float(reward)
            if terminated or truncated:
                break
        return self._process_frames(frames[-2:]), total_reward, terminated, truncated, info

    def _process_frames(self, frames: list[np.ndarray]) -> np.ndarray:
        if not self._is_screen:
            return frames[-1]
        from PIL import Image  # It is slow to import.

        image = Image.fromarray(np.maximum(frames[0], frames[-1]))
        return np.asarray(image.resize((FRAME_SIZE, FRAME_SIZE), Image.Resampling.BOX))
