"""How other programs read a run's status and weights, and send it commands."""
