"""Gives an instance its own stream of the global generators that its environment draws from.

Its episodes then do not depend on which other instances share its process.
"""

import random
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np

from qfleet_core.utils.imports import import_object


class GlobalGeneratorSwap:
    """A context in which the generators `names` have this object's state, which `seed` starts.

    The names are those of `qfleet_core.utils.global_rng.GENERATOR_NAMES`.
    """

    def __init__(self, names: Collection[str], seed: list[int]) -> None:
        accessors: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
            "random": (random.getstate, random.setstate),
            "numpy": (np.random.get_bit_generator, np.random.set_bit_generator),
        }
        if "torch" in names:
            accessors["torch"] = (
                import_object("torch:get_rng_state"),
                import_object("torch:set_rng_state"),
            )
        self._accessors = {name: accessors[name] for name in names}
        self.reseed(seed)

    def reseed(self, seed: list[int]) -> None:
        """Start new streams. Call it outside the context."""
        number = int(np.random.SeedSequence(seed).generate_state(1)[0])
        create_state: dict[str, Callable[[], Any]] = {
            "random": lambda: random.Random(number).getstate(),
            "numpy": lambda: np.random.MT19937(number),
            "torch": lambda: import_object("torch:Generator")().manual_seed(number).get_state(),
        }
        self._inactive_states = {name: create_state[name]() for name in self._accessors}

    def __enter__(self) -> None:
        self._swap_states()

    def __exit__(self, *exception: object) -> None:
        self._swap_states()

    def _swap_states(self) -> None:
        for name, (get_state, set_state) in self._accessors.items():
            active_state = get_state()
            set_state(self._inactive_states[name])
            self._inactive_states[name] = active_state


class PrivateRngWrapper(gymnasium.Wrapper):
    """Calls `env` within `generators`, which it seeds anew for each episode.

    Attributes:
        episode_seed: The last seed of `reset`, and the number of resets since. It determines the
            streams of the next episode that has no seed.
    """

    def __init__(self, env: gymnasium.Env, generators: GlobalGeneratorSwap) -> None:
        super().__init__(env)
        self.episode_seed = [0, 0]
        self._generators = generators

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Start new streams, and reset the environment."""
        last_seed, reset_count = self.episode_seed
        self.episode_seed = [last_seed, reset_count + 1] if seed is None else [seed, 0]
        self._generators.reseed(self.episode_seed)
        with self._generators:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        """Step the environment."""
        with self._generators:
            return self.env.step(action)
