"""Finished episodes, and the evaluation of one set of weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qfleet_core.data.messages import Stats
from qfleet_core.data.weights import Weights
from qfleet_core.utils.confidence import compute_student_margin

MAX_INFO_KEYS = 32
CONFIRMATION_EPISODES = 100
MIN_EPISODES_FOR_EARLY_STOP = 25
# If more episodes than this fail, the others say too little about the policy to call it solved.
MAX_FAILED_FRACTION = 0.1


class Episode(NamedTuple):
    """A finished episode.

    Attributes:
        env_index: The index of its environment within the actor or evaluator.
        episode_return: The undiscounted sum of its rewards, which is never clipped.
        info: The numeric entries of its last step's `info`.
    """

    env_index: int
    episode_return: float
    info: Stats


def compute_mean_info(episodes: Iterable[Episode]) -> Stats:
    """Return the mean of each `info` entry, for the first `MAX_INFO_KEYS` keys in sorted order."""
    values: dict[str, list[float]] = {}
    for episode in episodes:
        for key, value in episode.info.items():
            values.setdefault(key, []).append(value)
    return {key: sum(values[key]) / len(values[key]) for key in sorted(values)[:MAX_INFO_KEYS]}


@dataclass(frozen=True)
class Score:
    """The statistics of a policy's episodes.

    Attributes:
        mean: The mean return.
        standard_deviation: That of the returns, without Bessel's correction.
        mean_length: The mean number of steps in an episode.
        episode_count: The episodes in `mean`.
        independent_count: That count, with episodes that are copies of each other counted once.
        cut_count: The episodes that reached `eval.max_steps`. `mean` has their return so far.
        failed_count: The episodes whose environment failed. They are not in `mean`.
        is_sampled: Whether actions were sampled from the policy, instead of greedy.
    """

    mean: float
    standard_deviation: float
    mean_length: float
    episode_count: int
    independent_count: int
    cut_count: int = 0
    failed_count: int = 0
    is_sampled: bool = False

    @property
    def has_only_identical_episodes(self) -> bool:
        """Whether there are several episodes, and all are the same one."""
        return self.independent_count == 1 < self.episode_count

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval: 0 if episodes never differ, infinite for just one."""
        if self.independent_count < 2:
            return 0.0 if self.has_only_identical_episodes else math.inf
        return compute_student_margin(self.standard_deviation, self.independent_count)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for `mean`, or None without two independent episodes."""
        if self.independent_count < 2:
            return None
        return self.mean - self.margin, self.mean + self.margin

    def is_better_than(self, other: Score, margin_factor: float = 1.0) -> bool:
        """Return whether `mean` exceeds `other`'s by `margin_factor` margins of the difference."""
        return self.mean - other.mean > margin_factor * math.hypot(self.margin, other.margin)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "mean": self.mean,
            "deviation": self.standard_deviation,
            "length": self.mean_length,
            "episodes": self.episode_count,
            "independent": self.independent_count,
            "cut": self.cut_count,
            "failed": self.failed_count,
        } | ({"sampled": True} if self.is_sampled else {})

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> Score:
        """Return the score that `to_dict` stored."""
        return Score(
            mean=stored["mean"],
            standard_deviation=stored["deviation"],
            mean_length=stored["length"],
            episode_count=stored["episodes"],
            independent_count=stored["independent"],
            cut_count=stored["cut"],
            failed_count=stored["failed"],
            is_sampled=stored.get("sampled", False),
        )


@dataclass
class EpisodeLog:
    """The episodes of an evaluation so far.

    Attributes:
        episodes: Those that ended or were cut.
        batch_checksums: For each batch of them, a checksum of each episode.
        cut_count: The number of `episodes` that reached `eval.max_steps`.
        failed_count: The number of other episodes, which were lost to a failure.
        step_count: The environment steps of all of them.
        seconds: The time that they took.
        is_sampled: Whether their actions were sampled.
    """

    episodes: list[Episode] = field(default_factory=list)
    batch_checksums: list[list[int]] = field(default_factory=list)
    cut_count: int = 0
    failed_count: int = 0
    step_count: int = 0
    seconds: float = 0.0
    is_sampled: bool = False

    @property
    def returns(self) -> list[float]:
        """The return of each episode."""
        return [episode.episode_return for episode in self.episodes]

    def compute_score(self) -> Score | None:
        """Return the statistics of the episodes, or None if there are none."""
        if not self.episodes:
            return None
        batches = [checksums for checksums in self.batch_checksums if checksums]
        # Instances that ignore their seeds play the same episode side by side.
        independent_count = sum(len(batch) if len(set(batch)) > 1 else 1 for batch in batches)
        if len({checksum for batch in batches for checksum in batch}) == 1:
            independent_count = 1
        return Score(
            mean=float(np.mean(self.returns)),
            standard_deviation=float(np.std(self.returns)),
            mean_length=self.step_count / len(self.episodes),
            episode_count=len(self.episodes),
            independent_count=independent_count,
            cut_count=self.cut_count,
            failed_count=self.failed_count,
            is_sampled=self.is_sampled,
        )


@dataclass
class Evaluation:
    """An evaluation, finished or in progress. Another evaluator can continue it.

    Attributes:
        weights: The weights under evaluation.
        episode_count: The number of episodes that it needs.
        target_return: `stop.return`, or None.
        is_periodic: Whether it is cancelled when training stops.
        min_episode_count: The episodes that `soft_limit_seconds` does not apply to.
        soft_limit_seconds: Further episodes are started only if they should end by then.
        hard_limit_seconds: It ends by then, and discards any unfinished batch of episodes.
        is_confirmation: The weights reached `target_return` once, and `log` has the new episodes
            that must confirm it.
        has_ended_early: Whether it ran out of time, or cannot confirm `target_return`.
        log: The episodes so far.
        is_sampled: Whether to sample actions from the policy, instead of taking greedy ones.
    """

    weights: Weights
    episode_count: int
    target_return: float | None = None
    is_periodic: bool = False
    min_episode_count: int = 1
    soft_limit_seconds: float = math.inf
    hard_limit_seconds: float = math.inf
    is_confirmation: bool = False
    has_ended_early: bool = False
    log: EpisodeLog = field(default_factory=EpisodeLog)
    is_sampled: bool = False

    @property
    def remaining_episodes(self) -> int:
        """The number of episodes still to run."""
        return 0 if self.has_ended_early else self.episode_count - len(self.log.episodes)

    @property
    def is_solved(self) -> bool:
        """Whether the confirmation episodes reached `target_return` too."""
        return self.is_confirmation and self._meets_target

    def choose_batch_size(self, env_count: int, parallel_count: int = 1) -> int:
        """Return the episodes to start next on `env_count` environments.

        `parallel_count` of them step at the same time, so that many take no longer than one.
        """
        log = self.log
        batch_size = min(self.remaining_episodes, env_count)
        if not log.episodes:
            # Under a hard limit, the first episodes show how many fit.
            return (
                batch_size
                if self.hard_limit_seconds == math.inf
                else min(batch_size, parallel_count)
            )
        episodes_per_second = len(log.episodes) / log.seconds
        soft_count = (self.soft_limit_seconds - log.seconds) * episodes_per_second
        hard_count = (self.hard_limit_seconds - log.seconds) * episodes_per_second
        required_count = self.min_episode_count - len(log.episodes)
        return int(max(min(batch_size, max(soft_count, required_count), hard_count), 0))

    def update_stage(self) -> None:
        """After a batch, start the confirmation if it is due, or abandon a hopeless one."""
        if self.is_confirmation:
            self.has_ended_early |= self._cannot_confirm_target
        elif self._meets_target:
            self.is_confirmation = True
            self.episode_count = CONFIRMATION_EPISODES
            self.hard_limit_seconds -= self.log.seconds
            self.log = EpisodeLog()

    @property
    def _meets_target(self) -> bool:
        log = self.log
        if self.target_return is None or len(log.episodes) < self.episode_count or log.cut_count:
            return False
        failed_fraction = log.failed_count / (log.failed_count + len(log.episodes))
        is_reliable = failed_fraction <= MAX_FAILED_FRACTION
        return is_reliable and bool(np.mean(log.returns) >= self.target_return)

    @property
    def _cannot_confirm_target(self) -> bool:
        """Whether an episode was cut, or the mean is two standard errors below the target."""
        returns = self.log.returns
        if self.target_return is None or len(returns) < MIN_EPISODES_FOR_EARLY_STOP:
            return bool(self.log.cut_count)
        upper_bound = np.mean(returns) + 2 * np.std(returns) / len(returns) ** 0.5
        return bool(self.log.cut_count or upper_bound < self.target_return)
