"""`qfleet.evaluate` and `qfleet eval`, which measure the return of a stored run's policy."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.evaluation.recording import record_dataset
from qfleet.evaluation.stored_environment import (
    check_environment_spec,
    load_runnable_snapshot,
    seed_environment_globals,
)
from qfleet.evaluation.video import record_video
from qfleet.system.process_setup import use_torch_threads
from qfleet.system.working_directory import allow_working_directory_imports
from qfleet_actors.evaluator import Evaluator, run_to_completion
from qfleet_core.data.evaluation import Evaluation, compute_mean_info
from qfleet_core.errors import UsageError
from qfleet_core.utils.working_directory import preserve_working_directory

logger = logging.getLogger("qfleet")


@allow_working_directory_imports()
def evaluate(
    run: str | os.PathLike,
    episodes: int = 100,
    seed: int = 0,
    video: str | os.PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    record: str | None = None,
) -> dict[str, Any]:
    """Run episodes with a run's saved policy: greedy, unless its saved score is a sampled one.

    Args:
        run: The run directory.
        episodes: The number of episodes.
        seed: Determines the seeds of the episodes.
        video: If given, an `.mp4` or `.gif` file to which one more episode is recorded.
        overrides: `env.*` and `eval.*` settings, by dotted key, such as `eval.deterministic`.
        record: If given, the id of a new Minari dataset, such as `pole/expert-v0`, to which
            `episodes` more episodes are recorded.

    Returns:
        What `qfleet eval --json` prints: `mean_return`; its 95% `interval`, or None without two
        different episodes; `cut`, the number of episodes truncated at `eval.max_steps`; `failed`,
        the number lost to failures and replaced; `info`, the mean of each numeric entry of the
        episodes' last `info`; and all `returns`.

    Raises:
        UsageError: If `run` has no weights, or its environment has changed or does not work.
        RunError: If the environment keeps failing, or a return is not finite.
    """
    if episodes < 1 or seed < 0:
        raise UsageError(f"episodes={episodes} must be at least 1, and seed={seed} at least 0")
    snapshot = load_runnable_snapshot(run, overrides)
    # The environment may change the working directory.
    video_path = Path(video).absolute() if video else None
    config = snapshot.config
    with ExitStack() as stack:
        stack.enter_context(preserve_working_directory())
        if not snapshot.spec.images:  # A small network is slower on several threads.
            stack.enter_context(use_torch_threads(1))
        check_environment_spec(config, snapshot.spec)
        if video_path:
            record_video(snapshot, seed, video_path)
        if record:
            record_dataset(snapshot, record, episodes, seed)
        config.eval.episodes = episodes
        seed_environment_globals(seed)
        evaluator = Evaluator(config, snapshot.spec, np.random.default_rng(seed))
        stack.callback(evaluator.close)
        task = evaluator.run_evaluation(
            Evaluation(snapshot.weights, episodes, is_sampled=snapshot.is_sampled)
        )
        log = run_to_completion(task).log
    score = log.compute_score()
    assert score
    if score.independent_count < score.episode_count / 2:
        logger.warning(
            "warning: different seeds gave identical episodes, so %d episodes count as %d. If the "
            "environment is random, it must draw from the np_random that reset(seed) seeds.",
            score.episode_count,
            score.independent_count,
        )
    return {
        "mean_return": score.mean,
        "interval": score.interval,
        "cut": score.cut_count,
        "failed": score.failed_count,
        "info": compute_mean_info(log.episodes),
        "returns": log.returns,
    }
