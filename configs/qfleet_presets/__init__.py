"""Presets: `<algorithm>.yaml` fits any environment, `<task>/<algorithm>.yaml` is tuned."""
