import numpy as np
import pytest

from qfleet_core.data.compression import (
    BLOCK_OVERHEAD_BYTES,
    MAX_CONTAINER_BLOCK_BYTES,
    choose_frames_per_block,
    compress_frames,
    count_compressed_bytes,
    decompress_frames,
    select_blocks,
)
from qfleet_core.specs import TensorSpec


def read_through_compression(frames, stack_size, frame_indices):
    """Compress `frames`, and return the decompressed ones at `frame_indices`."""
    frame_spec = TensorSpec(frames.shape[1:], frames.dtype)
    compressed = compress_frames(frames, choose_frames_per_block(frame_spec, stack_size))
    decompressed, indices = decompress_frames(select_blocks(compressed, frame_indices), frame_spec)
    return decompressed[indices]


@pytest.mark.parametrize("value_count", [1, 2, 256], ids=["constant", "binary", "incompressible"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((84, 84), "uint8"),
        ((3, 200, 200), "float32"),
        ((2000,), "bool"),
        ((MAX_CONTAINER_BLOCK_BYTES,), "uint8"),
        ((1080, 1920, 3), "uint8"),
    ],
)
def test_compression_of_any_size_and_dtype_is_lossless(shape, dtype, value_count):
    rng = np.random.default_rng(0)
    frames = rng.integers(value_count, size=(3, *shape), dtype="u1").astype(dtype)
    frame_indices = np.array([[0, 0], [2, 1]])
    restored = read_through_compression(frames, 2, frame_indices)
    assert restored.dtype == frames.dtype
    assert np.array_equal(restored, frames[frame_indices])


@pytest.mark.parametrize("stack_size", [1, 2, 3, 4, 9])
def test_select_blocks_with_indices_outside_the_ring_wraps_around(stack_size):
    rng = np.random.default_rng(0)
    frames = rng.integers(4, size=(23, 84, 84), dtype="u1")
    frame_indices = rng.integers(-5, 28, (100, 8))
    restored = read_through_compression(frames, stack_size, frame_indices)
    assert np.array_equal(restored, frames[frame_indices % 23])


def test_compression_of_transposed_view_keeps_its_logical_order():
    frames = np.arange(2 * 40 * 30, dtype=np.int16).reshape(2, 40, 30).transpose(0, 2, 1)
    assert np.array_equal(read_through_compression(frames, 2, np.array([[0, 1]]))[0], frames)


def test_compression_of_equal_frames_shares_bytes_and_selects_each_block_once():
    frames = np.random.default_rng(0).integers(256, size=(1, 7000), dtype="u1").repeat(8, axis=0)
    compressed = compress_frames(frames, 4)
    block_bytes = len(compressed.blocks[0]) + BLOCK_OVERHEAD_BYTES
    assert count_compressed_bytes(compressed) == 2 * block_bytes < 2.1 * 7000
    assert len(select_blocks(compressed, np.array([[1, 2, 3, 4, 2, 3, 4, 5]])).blocks) == 2
