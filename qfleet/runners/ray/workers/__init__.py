"""The Ray actors that run an actor, the evaluator or a learner."""
