"""Environments, fixtures and helpers that tests share. Benchmarks may import them too."""
