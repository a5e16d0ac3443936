"""Users' code that observes and controls a run."""
