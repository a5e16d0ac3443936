"""Plans a run and drives it to its end, on either runner."""
