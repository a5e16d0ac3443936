"""Transitions added and sampled per second through a Reverb server on loopback.

Reverb always listens on every interface, so run this in a network namespace that has only loopback.
"""

import numpy as np
import reverb
import tensorflow as tf
from harness import run_script, serve_measurements

CAPACITY = 100_000
BLOCK_SIZE = 512
TABLE_NAME = "transitions"


def create_pong_frames(count: int) -> np.ndarray:
    """Return frames with two walls, two paddles and a ball, which compress as Pong's do."""
    frames = np.full((count, 84, 84), 87, np.uint8)
    frames[:, 10:14] = frames[:, 78:] = 236
    positions = np.random.default_rng(0).integers(14, 72, (count, 4))
    for frame, (left, right, y, x) in zip(frames, positions, strict=True):
        frame[left : left + 6, 8:10] = frame[right : right + 6, 74:76] = frame[y : y + 2, x] = 147
    return frames


def serve_reverb_rates(library: str, is_atari: bool, batch_size: int) -> None:
    """Time adding, and then sampling with a priority update. `library` is always `reverb`."""
    if is_atari:
        frames = create_pong_frames(BLOCK_SIZE)
        frames_per_item = 5  # A transition's two stacks of 4 share their frames.
    else:
        frames = np.random.rand(BLOCK_SIZE, 8).astype(np.float32)
        frames_per_item = 2
    table = reverb.Table(
        TABLE_NAME,
        sampler=reverb.selectors.Prioritized(0.6),
        remover=reverb.selectors.Fifo(),
        max_size=CAPACITY,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature={
            "obs": tf.TensorSpec((frames_per_item, *frames.shape[1:]), frames.dtype),
            "act": tf.TensorSpec((), tf.int64),
            "rew": tf.TensorSpec((), tf.float32),
        },
    )
    server = reverb.Server([table])
    address = f"127.0.0.1:{server.port}"
    with reverb.Client(address).trajectory_writer(frames_per_item) as writer:

        def add_block() -> None:
            for frame in frames:
                writer.append({"obs": frame, "act": np.int64(1), "rew": np.float32(1)})
                if writer.episode_steps >= frames_per_item:
                    history = writer.history
                    item = {
                        "obs": history["obs"][-frames_per_item:],
                        "act": history["act"][-2],
                        "rew": history["rew"][-2],
                    }
                    writer.create_item(TABLE_NAME, 1.0, item)
            writer.end_episode()

        serve_measurements(add_block, BLOCK_SIZE - frames_per_item + 1)
    dataset = reverb.TrajectoryDataset.from_table_signature(address, TABLE_NAME, 2 * batch_size)
    batches = iter(dataset.batch(batch_size).prefetch(2))
    client = reverb.TFClient(address)
    priorities = tf.constant(np.random.rand(batch_size))

    def sample_and_update() -> None:
        client.update_priorities(TABLE_NAME, next(batches).info.key, priorities)

    serve_measurements(sample_and_update, batch_size)


if __name__ == "__main__":
    run_script(serve_reverb_rates)
