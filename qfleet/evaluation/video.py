"""Records an episode of a stored policy as a video."""

import itertools
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.evaluation.episode import run_episode
from qfleet.inference.model import PolicySnapshot
from qfleet_core.errors import UsageError

MAX_FRAME_COUNT = 3_000
FRAMES_PER_SECOND = 30

_WRITER_OPTIONS_BY_SUFFIX: dict[str, dict[str, Any]] = {
    ".gif": {"duration": 1000 / FRAMES_PER_SECOND, "loop": 0},
    ".mp4": {"fps": FRAMES_PER_SECOND, "macro_block_size": 2, "ffmpeg_log_level": "error"},
}


def record_video(snapshot: PolicySnapshot, seed: int, path: Path) -> None:
    """Write the first `MAX_FRAME_COUNT` frames of one episode to an MP4 or GIF file.

    Raises:
        UsageError: If `path` is unsuitable, imageio is missing, or the environment cannot render.
    """
    options = _WRITER_OPTIONS_BY_SUFFIX.get(path.suffix.lower())
    if options is None or not path.parent.is_dir():
        raise UsageError(
            f"--video should be an .mp4 or .gif file in a directory that exists, not {path}"
        )
    try:
        import imageio.v2 as imageio
    except ModuleNotFoundError:
        raise UsageError("--video needs qfleet's `video` extra: install it") from None
    with closing(run_episode(snapshot, seed, render=True)) as steps:
        first_step = next(steps)  # Any error is raised here, before the file is created.
        with imageio.get_writer(path, **options) as writer:
            for step in itertools.islice(itertools.chain([first_step], steps), MAX_FRAME_COUNT):
                writer.append_data(np.asarray(step.frame))
