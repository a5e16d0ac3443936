"""Creates Gymnasium environments, steps them in batches, and rebuilds those that fail."""
