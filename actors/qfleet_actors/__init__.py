"""Actors and the evaluator, which step environments."""
