"""Benchmarks of speed, learning and fault tolerance. Run them from the repository root."""
