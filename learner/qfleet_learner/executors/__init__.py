"""How a learner runs its updates: compiled by Inductor, and several in one launch."""
