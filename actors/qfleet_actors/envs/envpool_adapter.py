"""Adapts EnvPool (Weng et al., 2022, arXiv:2206.10558), whose `reset` ignores seeds."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from qfleet_core.errors import UsageError
from qfleet_core.settings import EnvSettings
from qfleet_core.utils.imports import import_object

ENVPOOL_PREFIX = "envpool:"
SEED_LIMIT = 2**31 - 2**17  # EnvPool adds an instance's index to a signed 32-bit seed.


def is_envpool_id(env_id: Any) -> bool:
    """Return whether `env_id` has the form `envpool:Task-v0`."""
    return isinstance(env_id, str) and env_id.startswith(ENVPOOL_PREFIX)


def is_envpool(env: Any) -> bool:
    """Return whether `env` is a result of `envpool.make`."""
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


def create_envpool(settings: EnvSettings, env_count: int, thread_count: int) -> EnvPoolAdapter:
    """Create `env_count` instances of the task that `settings.id` names."""
    kwargs = dict(settings.kwargs)
    if settings.max_episode_steps:
        kwargs["max_episode_steps"] = settings.max_episode_steps
    task = str(settings.id).removeprefix(ENVPOOL_PREFIX)
    template = import_object("envpool:make_gymnasium")(task, **kwargs)
    return EnvPoolAdapter(template, env_count, kwargs.get("num_threads", thread_count))


class EnvPoolAdapter(VectorEnv):
    """A `VectorEnv` that creates a pool with the settings of `template` when it is seeded.

    That is slow, so it is done only for the first seed, and when that seed is given again. Any
    other seed starts new episodes from the pool's current random state.
    """

    def __init__(self, template: Any, env_count: int, thread_count: int) -> None:
        if not isinstance(template, VectorEnv):
            raise UsageError("an EnvPool environment must be made with env_type='gymnasium'")
        self.num_envs = env_count
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = template.single_observation_space
        self.single_action_space = template.single_action_space
        self.observation_space = batch_space(self.single_observation_space, env_count)
        self.action_space = batch_space(self.single_action_space, env_count)
        self._pool: Any = template
        self._sizes = {"num_envs": env_count, "batch_size": env_count, "num_threads": thread_count}
        self._first_seed: int | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Start new episodes."""
        if self._first_seed in (None, seed):
            self._first_seed = seed or 0
            spec = self._pool.spec
            config = spec.config._replace(seed=self._first_seed % SEED_LIMIT, **self._sizes)
            self._pool.close()
            self._pool = type(self._pool)(type(spec)(config))
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        """Step all instances. Of `info`, only the environment's own arrays are kept."""
        *outcome, info = self._pool.step(actions)
        for key in ("env_id", "elapsed_step"):
            info.pop(key, None)
        return *outcome, info

    def close_extras(self, **kwargs: Any) -> None:
        """Close the pool."""
        self._pool.close()
