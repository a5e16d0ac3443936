"""The runner that gives each component a Ray process, and replaces those that fail."""
