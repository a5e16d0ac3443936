# Continuous Q-learning with a quadratic advantage, whose maximum has a closed form
algorithm:
  name: naf
  n_step: 1  # longer returns would include the exploration noise
  target_period: 64  # with faster target updates, the error in V dominates the advantage term
exploration: {base: 0.6, spread: 4}
