"""Policies, exploration strategies, adders and updaters of the built-in algorithms."""
