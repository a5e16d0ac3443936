"""Executors, which run tensor functions faster than eager PyTorch with the same results."""
