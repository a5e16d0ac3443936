from functools import partial

import numpy as np
import pytest

from qfleet_actors.evaluator import run_to_completion
from qfleet_core.data.evaluation import Evaluation
from qfleet_core.errors import RunError
from tests.support.components import create_actor, create_plan
from tests.support.controlled_envs import FailingScriptedEnv
from tests.support.edge_envs import OwnGeneratorEnv, SignEnv
from tests.support.envs import ConstantEnv, ScriptedEnv, create_sequence_factory
from tests.support.evaluators import create_evaluator, evaluate_untrained_network


def evaluate_env(env, **settings):
    return evaluate_untrained_network(create_plan(env, **settings))


def test_evaluator_with_unequal_episode_lengths_does_not_favor_short_episodes():
    factory = create_sequence_factory(ScriptedEnv([1]), ScriptedEnv([1] * 9))
    evaluation = evaluate_env(factory, actors__envs=2)
    assert len(evaluation.log.returns) == 10
    assert evaluation.log.compute_score().mean == 5


@pytest.mark.parametrize(("max_steps", "expected_return"), [(100, 100), (None, 10_000)])
def test_evaluator_with_endless_episode_truncates_and_counts_it(max_steps, expected_return):
    evaluation = evaluate_env(ConstantEnv, eval__max_steps=max_steps, eval__episodes=1)
    assert evaluation.log.returns == [expected_return]
    assert evaluation.log.cut_count == 1


def test_reported_returns_ignore_reward_clipping_and_life_loss():
    class ThreeLifeEnv(ScriptedEnv):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"lives": 3}

        def step(self, action):
            return *super().step(action)[:4], {"lives": 3 - self.step_count}

    plan = create_plan(
        lambda: ThreeLifeEnv([10] * 3),
        env__clip_rewards=True,
        env__life_ends=True,
        actors__envs=1,
        actors__segment=3,
        eval__episodes=1,
    )
    assert evaluate_untrained_network(plan).log.returns == [30]
    actor = create_actor(plan)
    segment = actor.collect_segment(0).experience
    assert segment.reward.tolist() == [1, 1, 1]
    assert segment.discount.tolist() == [0, 0, 0]
    assert actor.get_stats()["episodes"] == 1
    assert actor.get_stats()["return"] == 30


def test_evaluator_with_target_reached_only_once_stops_the_confirmation_early():
    class FirstEpisodeRewardEnv(ScriptedEnv):
        episode_count = 0

        def reset(self, **kwargs):
            self.episode_count += 1
            self.rewards = [100 if self.episode_count == 1 else 0]
            return super().reset(**kwargs)

    evaluation = evaluate_env(FirstEpisodeRewardEnv, stop__return=50)
    assert not evaluation.is_solved
    assert (
        evaluation.log.returns == [0] * 32
    )  # Two batches of 16 exceed the minimum of 25 episodes.


def test_evaluator_with_target_reached_again_on_100_episodes_is_solved():
    evaluation = evaluate_env(ScriptedEnv, stop__return=3)
    assert evaluation.is_solved
    assert len(evaluation.log.returns) == 100


def test_evaluator_with_failing_environments_counts_only_complete_episodes():
    evaluation = evaluate_env(lambda: FailingScriptedEnv(8, episode_length=3), actors__envs=2)
    assert evaluation.log.returns == [7] * 10
    assert evaluation.log.failed_count == 4  # Each instance fails in every third episode.


def test_evaluator_that_completes_no_episode_raises_with_the_cause():
    with pytest.raises(RunError, match=r"(?s)^evaluation failed 5 times.*injected failure"):
        evaluate_env(lambda: FailingScriptedEnv(3, episode_length=3), actors__envs=2)


def test_evaluator_with_cut_episodes_above_target_is_not_solved():
    evaluation = evaluate_env(ConstantEnv, eval__max_steps=100, stop__return=50)
    assert evaluation.log.returns == [100] * 10
    assert not evaluation.is_solved


def test_evaluator_with_frequent_failures_above_target_is_not_solved():
    evaluation = evaluate_env(
        lambda: FailingScriptedEnv(8, episode_length=3), actors__envs=2, stop__return=1
    )
    assert evaluation.log.returns == [7] * 10
    assert not evaluation.is_solved


def test_evaluator_with_instances_that_ignore_seeds_counts_each_batch_once():
    evaluation = evaluate_env(OwnGeneratorEnv, actors__envs=4, eval__episodes=12)
    score = evaluation.log.compute_score()
    assert (score.episode_count, score.independent_count) == (12, 3)
    distinct_returns = evaluation.log.returns[::4]
    expected_margin = 4.303 * np.std(distinct_returns, ddof=1) / 3**0.5
    assert score.margin == pytest.approx(expected_margin, rel=1e-3)


def test_evaluator_with_equal_returns_from_different_episodes_counts_all():
    score = evaluate_env(partial(SignEnv, is_reward_constant=True)).log.compute_score()
    assert score.independent_count == 10
    assert score.interval == (10, 10)


def test_evaluator_past_hard_limit_discards_unfinished_batch():
    evaluator = create_evaluator(create_plan(ScriptedEnv))
    evaluation = Evaluation(evaluator.flat_weights.get_weights(0), 10, hard_limit_seconds=0)
    assert run_to_completion(evaluator.run_evaluation(evaluation)).log.compute_score() is None
