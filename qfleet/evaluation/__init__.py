"""Scores, videos and value estimates of a stored policy."""
