"""Aggregates the workers' statistics, and writes them to sinks."""
