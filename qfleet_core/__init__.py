"""Settings, messages, networks and algorithms that actors, replay and learners share.

Only `acceleration`, `algorithms`, `networks` and `optim` import torch.
"""
