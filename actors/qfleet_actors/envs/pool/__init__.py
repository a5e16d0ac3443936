"""The environment pool: subprocesses that step environments and write to shared memory."""
