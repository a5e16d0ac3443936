"""The experience buffers: prioritized replay shards, and the on-policy queues. No torch."""
