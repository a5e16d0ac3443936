"""The global generators of `random`, `np.random` and, if it is imported, torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# In the order of `get_global_rng_state`.
GENERATOR_NAMES = ("random", "numpy", "torch")


def seed_global_generators(rng: np.random.Generator) -> None:
    """Seed them from `rng`, for environments that use them instead of `np_random`."""
    random.seed(int(rng.integers(2**32)))
    np.random.seed(rng.integers(2**32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int(rng.integers(2**32)))


def get_global_rng_state() -> list[Any]:
    """Return their state, in a form that can be compared and stored as JSON."""
    version, words, next_gaussian = random.getstate()
    name, keys, *positions = np.random.get_state()
    state = [[version, list(words), next_gaussian], [name, np.asarray(keys).tolist(), *positions]]
    if torch := sys.modules.get("torch"):
        state.append(torch.get_rng_state().tolist())
    return state


def list_used_generators(state: list[Any] | None) -> set[str]:
    """Return the generators in `state` that have been used since `get_global_rng_state`."""
    if state is None:
        return set()
    entries = zip(GENERATOR_NAMES, state, get_global_rng_state(), strict=False)
    return {name for name, previous, current in entries if previous != current}


def set_global_rng_state(state: list[Any] | None) -> None:
    """Restore the result of `get_global_rng_state`. If nothing has changed, write nothing."""
    if state is None or not list_used_generators(state):
        return
    (version, words, next_gaussian), numpy_state, *torch_states = state
    random.setstate((version, tuple(words), next_gaussian))
    np.random.set_state(tuple(numpy_state))
    if torch_states and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(torch_states[0], dtype=torch.uint8, device="cpu"))


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Restore the generators' state when this context exits."""
    state = get_global_rng_state()
    try:
        yield
    finally:
        set_global_rng_state(state)
