"""Flat weight storage, optimizers, parameter groups and gradient averaging."""
