"""Chooses the weights that a run saves, and scores them on episodes that did not select them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from qfleet.config.flattening import flatten_config
from qfleet.storage.checkpoints import BestWeights
from qfleet_core.data.evaluation import Evaluation, Score
from qfleet_core.data.weights import Weights
from qfleet_core.settings import Config

# Scores are comparable only while these settings stay the same.
EVALUATION_KEYS = ("eval.kwargs", "eval.max_steps", "eval.deterministic")
# The champion is the maximum of many evaluations, so it must lead by more than one 95% margin.
CHAMPION_MARGIN_FACTOR = 1.5
# A final evaluation aims at a standard error of this fraction of the mean or, if it is larger, of
# the returns' standard deviation.
RELATIVE_STANDARD_ERROR = 0.02
MAX_FINAL_EPISODES = 1000
# Beyond `eval.episodes`, the score may take this fraction of the training's steps and of its time,
# or the minimum. Each side of a comparison may take half that fraction.
SCORE_COST_FRACTION = 0.1
MIN_SCORE_STEPS = 20_000
MIN_SCORE_SECONDS = 3.0


class Candidate(NamedTuple):
    """Evaluated `weights`, and their `score`."""

    weights: Weights
    score: Score

    @property
    def lower_bound(self) -> float:
        """The mean return less about one standard error, which discounts a lucky evaluation."""
        margin = self.score.margin
        return self.score.mean - (margin / 2 if math.isfinite(margin) else 0)


def get_evaluation_key(config: Config) -> str:
    """Return a string that differs between configs whose scores cannot be compared."""
    flat = flatten_config(config)
    return json.dumps([flat.get(key) for key in EVALUATION_KEYS], sort_keys=True)


class PolicySelector:
    """Tracks the evaluations of a run with `config`.

    Attributes:
        latest: The most recently evaluated weights.
        champion: The weights with the highest `Candidate.lower_bound`, the latest among equals.
        is_solved: Whether `latest` has reached `stop.return`.
    """

    def __init__(self, config: Config) -> None:
        self.latest: Candidate | None = None
        self.champion: Candidate | None = None
        self.is_solved = False
        self._evaluation_key = get_evaluation_key(config)
        algorithm = config.algorithm
        # A custom algorithm's network may have no `sample_action`.
        can_sample = algorithm.has_stochastic_policy and ":" not in algorithm.name
        self._chooses_mode = can_sample and config.eval.deterministic is None

    def restore_candidate(self, best: BestWeights) -> bool:
        """Start from a stored policy. Return False if it must be evaluated again instead."""
        if not best.score or best.evaluation_key != self._evaluation_key:
            return False
        self.latest = self.champion = Candidate(best.weights, best.score)
        return True

    def add_evaluation(self, evaluation: Evaluation) -> None:
        """Record the evaluation of weights that are no older than any before."""
        score = evaluation.log.compute_score()
        if not score:
            return
        # Sampling replaces a score of the same weights only if it solves the run or is better.
        if (
            score.is_sampled
            and self.latest
            and self.latest.weights.version == evaluation.weights.version
            and not (evaluation.is_solved or score.is_better_than(self.latest.score))
        ):
            return
        self.latest = Candidate(evaluation.weights, score)
        self.is_solved = evaluation.is_solved
        if not self.champion or self.latest.lower_bound >= self.champion.lower_bound:
            self.champion = self.latest

    def should_try_sampling(self, training_return: float | None) -> bool:
        """Return whether the actors' `training_return` suggests that sampling beats `latest`."""
        if not (self._chooses_mode and self.latest) or self.is_solved or training_return is None:
            return False
        score = self.latest.score
        return not score.is_sampled and training_return > score.mean

    def select_candidate(self) -> Candidate | None:
        """Return `latest`, unless `champion` is better beyond the noise."""
        if self.is_solved or not (self.champion and self.latest):
            return self.latest
        is_better = self.champion.score.is_better_than(self.latest.score, CHAMPION_MARGIN_FACTOR)
        return self.champion if is_better else self.latest

    def create_best_weights(self, weights: Weights, score: Score | None) -> BestWeights:
        """Return the stored form of `weights` and their `score`."""
        return BestWeights(weights, score, self._evaluation_key)


@dataclass(frozen=True)
class FinalSelection:
    """The evaluations after training.

    Attributes:
        config: The run's settings.
        selector: The evaluations so far. `run_evaluation` must add to it those that are logged.
        env_steps: The steps of the training.
        training_seconds: Its duration.
        get_remaining_seconds: Returns the time that is left for all evaluations.
        training_return: The actors' recent mean return, which is that of sampled actions.
        run_evaluation: Runs an evaluation, and logs it if its second argument is true. It returns
            the score, or None if no episode ended in time.
    """

    config: Config
    selector: PolicySelector
    env_steps: int
    training_seconds: float
    get_remaining_seconds: Callable[[], float]
    training_return: float | None
    run_evaluation: Callable[[Evaluation, bool], Score | None]

    def select_policy(self, last_weights: Weights, may_evaluate: bool) -> tuple[Weights, bool]:
        """Return the weights to save, and whether to sample their actions.

        They are `last_weights`, unless earlier ones are solved or better.

        Args:
            last_weights: The learner's final weights.
            may_evaluate: If false, decide from the evaluations so far.
        """
        selector = self.selector
        if may_evaluate and not selector.is_solved:
            if not selector.latest or selector.latest.weights.version < last_weights.version:
                self._evaluate_last_weights(last_weights, self.config.eval.always_samples)
            if selector.should_try_sampling(self.training_return):
                self._evaluate_last_weights(last_weights, is_sampled=True)
            if winner := self._compare_champion_with_latest():
                return winner.weights, winner.score.is_sampled
        selected = selector.select_candidate()
        if not selected:
            return last_weights, self.config.eval.always_samples
        is_earlier = selector.is_solved or selected is not selector.latest
        return selected.weights if is_earlier else last_weights, selected.score.is_sampled

    def score_weights(self, weights: Weights, is_sampled: bool) -> Score | None:
        """Return the score of `weights` on new episodes."""
        min_steps = min(MIN_SCORE_STEPS, self.env_steps / 2) if self._is_local else MIN_SCORE_STEPS
        max_steps = max(SCORE_COST_FRACTION * self.env_steps, min_steps)
        evaluation = self._create_evaluation(weights, is_sampled, max_steps, time_share=1)
        return self.run_evaluation(evaluation, False)

    @property
    def _is_local(self) -> bool:
        """Whether only steps limit the cost, because a timing must not change the results."""
        return self.config.runner == "local"

    def _evaluate_last_weights(self, weights: Weights, is_sampled: bool) -> None:
        evaluation = Evaluation(
            weights,
            self.config.eval.episodes,
            self.config.stop.return_,
            hard_limit_seconds=self.get_remaining_seconds() / 4,
            is_sampled=is_sampled,
        )
        self.run_evaluation(evaluation, True)

    def _compare_champion_with_latest(self) -> Candidate | None:
        """If the champion has the higher mean, evaluate both again and return the winner."""
        champion = self.selector.champion
        latest = self.selector.latest
        if self.selector.is_solved or not (champion and latest):
            return None
        if champion.score.mean <= latest.score.mean:
            return None
        max_steps = SCORE_COST_FRACTION / 2 * self.env_steps
        scores = []
        for candidate, time_share in ((champion, 1 / 3), (latest, 1 / 2)):
            evaluation = self._create_evaluation(
                candidate.weights, candidate.score.is_sampled, max_steps, time_share
            )
            scores.append(self.run_evaluation(evaluation, False))
        champion_score, latest_score = scores
        if not (champion_score and latest_score):
            return None
        return champion if champion_score.is_better_than(latest_score) else latest

    def _create_evaluation(
        self, weights: Weights, is_sampled: bool, max_steps: float, time_share: float
    ) -> Evaluation:
        """Return an evaluation that is sized by the variance of earlier episodes, not its own."""
        min_count = max(self.config.eval.episodes, 2)
        candidates = filter(None, [self.selector.latest, self.selector.champion])
        counts = [count_required_episodes(candidate.score, max_steps) for candidate in candidates]
        seconds = max(SCORE_COST_FRACTION * self.training_seconds, MIN_SCORE_SECONDS)
        return Evaluation(
            weights,
            episode_count=max(min_count, *counts, 0),
            min_episode_count=min_count,
            soft_limit_seconds=math.inf if self._is_local else seconds,
            hard_limit_seconds=self.get_remaining_seconds() * time_share,
            is_sampled=is_sampled,
        )


def count_required_episodes(score: Score, max_steps: float) -> int:
    """Return the episodes for `RELATIVE_STANDARD_ERROR`, if they are like those of `score`."""
    if score.independent_count < 2:  # The variance is unknown.
        count = 1 / RELATIVE_STANDARD_ERROR
    elif score.standard_deviation:
        scale = max(abs(score.mean), score.standard_deviation)
        count = (score.standard_deviation / (RELATIVE_STANDARD_ERROR * scale)) ** 2
    else:
        count = 0
    return int(min(count, max_steps / score.mean_length, MAX_FINAL_EPISODES))
