"""Builds and runs evaluators without a runner."""

import numpy as np

from qfleet_actors.evaluator import Evaluator, run_to_completion


def create_evaluator(plan):
    return Evaluator(plan.config, plan.spec, np.random.default_rng(0))


def evaluate_weights(evaluator, weights):
    """Return a finished periodic evaluation of `weights`."""
    return run_to_completion(evaluator.run_evaluation(evaluator.create_evaluation(weights)))


def evaluate_untrained_network(plan):
    """Return a finished periodic evaluation of a new network."""
    evaluator = create_evaluator(plan)
    return evaluate_weights(evaluator, evaluator.flat_weights.get_weights(0))
