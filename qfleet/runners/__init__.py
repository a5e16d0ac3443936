"""Runners, which decide where actors, buffers, learners and the evaluator run."""
