"""The runner that keeps all components in one process."""
