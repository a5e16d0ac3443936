"""Reads presets, files and overrides into a validated `Config`."""
