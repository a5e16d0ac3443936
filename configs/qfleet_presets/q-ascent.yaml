# Continuous Q-learning by gradient ascent on the action
extends: q-sampling
algorithm: {name: q-ascent}
