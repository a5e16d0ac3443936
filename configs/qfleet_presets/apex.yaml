# Ape-X: double, dueling, 3-step Q-learning, prioritized, with an epsilon for each environment
algorithm:
  name: apex
  double: true
  cautious: true
  dueling: true
  n_step: 3
exploration: {kind: per-actor}
replay: {prioritized: true}
