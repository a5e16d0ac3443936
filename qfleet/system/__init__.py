"""The operating system: resources, signals and process-wide settings."""
