"""LZ4 compression of large frames, which stay compressed from the actor to the learner.

Consecutive frames differ little, so up to `MAX_FRAMES_PER_BLOCK` of them share one LZ4 block. A
block is a `bytes` object whose first four bytes give its uncompressed size.
"""

from typing import NamedTuple

import imagecodecs
import lz4.block
import numpy as np

from qfleet_core.specs import TensorSpec

# The header of a `bytes` object, plus the allocator's average padding.
BLOCK_OVERHEAD_BYTES = 48
MAX_FRAMES_PER_BLOCK = 4
LZ4_WINDOW_BYTES = 65_535
# What the LZ4 frame format puts around independent blocks of up to 4 MiB.
CONTAINER_HEADER = bytes.fromhex("04224d18607073")
CONTAINER_FOOTER = bytes(4)
# Below 4 MiB, because incompressible data grows when it is compressed.
MAX_CONTAINER_BLOCK_BYTES = 4_000_000


class CompressedFrames(NamedTuple):
    """A sequence of frames.

    Attributes:
        blocks: [frames], of dtype object. Each frame's block; frames in one block share the object.
        offsets: [frames], uint8. Each frame's position within its block.
    """

    blocks: np.ndarray
    offsets: np.ndarray


class CompressedStacks(NamedTuple):
    """The frames that some transitions need.

    Attributes:
        blocks: [blocks], of dtype object, ordered by transition.
        indices: [transitions, frames per transition]. Each is the index of a block times
            `MAX_FRAMES_PER_BLOCK`, plus the frame's position within that block.
    """

    blocks: np.ndarray
    indices: np.ndarray


def choose_frames_per_block(frame_spec: TensorSpec, stack_size: int) -> int:
    """Return the block size. It is at most one stack, so sampling decompresses few extra frames."""
    if frame_spec.nbytes > LZ4_WINDOW_BYTES:
        return 1  # LZ4 cannot refer back to the previous frame.
    return min(stack_size, MAX_FRAMES_PER_BLOCK)


def compress_frames(frames: np.ndarray, frames_per_block: int) -> CompressedFrames:
    """Compress `frames` [count, ...] in blocks of `frames_per_block` consecutive frames."""
    frames = np.ascontiguousarray(frames)
    count = len(frames)
    groups = (
        frames[start : start + frames_per_block] for start in range(0, count, frames_per_block)
    )
    blocks = np.fromiter(map(lz4.block.compress, groups), object)
    offsets = (np.arange(count) % frames_per_block).astype(np.uint8)
    return CompressedFrames(blocks.repeat(frames_per_block)[:count], offsets)


def count_compressed_bytes(frames: CompressedFrames) -> int:
    """Return the memory that `frames` take. A block is counted with its first frame."""
    blocks = list(filter(None, frames.blocks[frames.offsets == 0].tolist()))
    return sum(map(len, blocks)) + BLOCK_OVERHEAD_BYTES * len(blocks)


def select_blocks(frames: CompressedFrames, frame_indices: np.ndarray) -> CompressedStacks:
    """Select the blocks that hold some frames, once for each transition that needs them.

    Args:
        frames: A ring of frames. Indices wrap around.
        frame_indices: Indices into `frames`, of shape [transitions, frames per transition].
    """
    offsets = frames.offsets.take(frame_indices, mode="wrap")
    # The high bits order the blocks by transition, so that a batch needs a contiguous range.
    block_keys = frame_indices - offsets + (np.arange(len(frame_indices)) << 40)[:, None]
    _, first_uses, block_indices = np.unique(block_keys, return_index=True, return_inverse=True)
    blocks = frames.blocks.take(frame_indices.take(first_uses), mode="wrap")
    indices = (block_indices * MAX_FRAMES_PER_BLOCK + offsets).astype(np.int32)
    return CompressedStacks(blocks, indices)


def decompress_frames(
    stacks: CompressedStacks, frame_spec: TensorSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Decompress the blocks that `stacks.indices` refers to.

    All blocks are decoded in one call, which writes to the output array and releases the GIL.

    Returns:
        The frames, [count, *frame_spec.shape], and indices into them shaped like `stacks.indices`.
    """
    block_indices, offsets = np.divmod(stacks.indices, MAX_FRAMES_PER_BLOCK)
    first_block = block_indices.min()
    blocks = stacks.blocks[first_block : block_indices.max() + 1].tolist()
    container, raw_sizes = _build_container(blocks)
    if frame_spec.nbytes > MAX_CONTAINER_BLOCK_BYTES:
        raw = np.stack([np.frombuffer(lz4.block.decompress(block), np.uint8) for block in blocks])
    else:
        raw = np.empty(raw_sizes.sum(), np.uint8)
        imagecodecs.lz4f_decode(container, out=raw.data)
    block_starts = (raw_sizes.cumsum() - raw_sizes) // frame_spec.nbytes
    frames = raw.view(frame_spec.dtype).reshape(-1, *frame_spec.shape)
    return frames, block_starts[block_indices - first_block] + offsets


def _build_container(blocks: list[bytes]) -> tuple[bytearray, np.ndarray]:
    """Return `blocks` in the LZ4 frame format, and their uncompressed sizes.

    In that format a block's first four bytes give its compressed size instead.
    """
    container = bytearray().join([CONTAINER_HEADER, *blocks, CONTAINER_FOOTER])
    container_bytes = np.frombuffer(container, np.uint8)
    sizes = np.fromiter(map(len, blocks), np.int64)
    prefix_indices = (len(CONTAINER_HEADER) + sizes.cumsum() - sizes)[:, None] + np.arange(4)
    raw_sizes = container_bytes[prefix_indices].view("<u4").ravel().astype(np.int64)
    container_bytes[prefix_indices] = (sizes - 4).astype("<u4")[:, None].view(np.uint8)
    return container, raw_sizes
