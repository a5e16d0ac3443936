"""Transitions added and sampled per second by the prioritized buffers of cpprb and Tianshou."""

import itertools
import math

import numpy as np
from harness import run_script, serve_measurements

ALPHA = 0.6
BETA = 0.4
BLOCK_SIZE = 512
STACK_SIZE = 4

# `BLOCK_SIZE` transitions, by field name.
Block = dict[str, np.ndarray]


class CpprbBuffer:
    """cpprb's prioritized buffer, to which `block` is added repeatedly."""

    def __init__(self, capacity: int, block: Block) -> None:
        import cpprb  # It and Tianshou are in different virtual environments.

        self.block = block
        fields = {
            name: {"shape": array.shape[1:] or 1, "dtype": array.dtype}
            for name, array in block.items()
        }
        options = {}
        if block["obs"].ndim > 2:  # Store each frame once.
            options = {"next_of": "obs", "stack_compress": "obs"}
            del fields["next_obs"]
        self.buffer = cpprb.PrioritizedReplayBuffer(capacity, fields, alpha=ALPHA, **options)

    def add_block(self) -> None:
        self.buffer.add(**self.block)

    def sample_and_update(self, priorities: np.ndarray) -> None:
        sample = self.buffer.sample(len(priorities), beta=BETA)
        self.buffer.update_priorities(sample["indexes"], priorities)


class TianshouBuffer:
    """Tianshou's prioritized buffer, to which `block` is added repeatedly."""

    def __init__(self, capacity: int, block: Block) -> None:
        import tianshou.data

        self.create_buffer = tianshou.data.ReplayBuffer.from_data
        self.fields = {
            "obs": block["obs"],
            "act": block["act"],
            "rew": block["rew"],
            "done": block["done"],
            "terminated": block["done"],
            "truncated": np.zeros_like(block["done"]),
            "obs_next": block["next_obs"],
        }
        options = {}
        if block["obs"].ndim > 2:  # Store each frame once. `obs_next` is then a placeholder.
            options = {"stack_num": STACK_SIZE, "ignore_obs_next": True}
            self.fields |= {"obs": block["obs"][..., -1].copy(), "obs_next": block["rew"]}
        self.buffer = tianshou.data.PrioritizedReplayBuffer(capacity, ALPHA, BETA, **options)

    def add_block(self) -> None:
        # Merging a buffer is much faster than `add`, which tracks episodes for each transition.
        self.buffer.update(self.create_buffer(**self.fields))

    def sample_and_update(self, priorities: np.ndarray) -> None:
        _, indices = self.buffer.sample(len(priorities))
        self.buffer.update_weight(indices, priorities)


BUFFER_CLASSES = {"cpprb": CpprbBuffer, "tianshou": TianshouBuffer}


def serve_replay_rates(library: str, capacity: int, is_atari: bool, batch_size: int) -> None:
    """Time adding, and then sampling with a priority update, on a full buffer."""
    rng = np.random.default_rng(0)
    observations = rng.random((BLOCK_SIZE + 1, 8), dtype=np.float32)
    if is_atari:
        frames = rng.integers(256, size=(BLOCK_SIZE + STACK_SIZE, 84, 84), dtype=np.uint8)
        observations = np.lib.stride_tricks.sliding_window_view(frames, STACK_SIZE, axis=0).copy()
    block = {
        "obs": observations[:-1],
        "act": rng.integers(2, size=BLOCK_SIZE),
        "rew": rng.random(BLOCK_SIZE, dtype=np.float32),
        "next_obs": observations[1:],
        "done": rng.random(BLOCK_SIZE) < 0.01,
    }
    # Generated in advance, so that their cost is not measured.
    priorities = itertools.cycle(rng.uniform(0.01, 1.0, (64, batch_size)).astype(np.float32))

    buffer = BUFFER_CLASSES[library](capacity, block)
    for _ in range(math.ceil(capacity / BLOCK_SIZE)):
        buffer.add_block()
    serve_measurements(buffer.add_block, BLOCK_SIZE)
    serve_measurements(lambda: buffer.sample_and_update(next(priorities)), batch_size)


if __name__ == "__main__":
    run_script(serve_replay_rates)
